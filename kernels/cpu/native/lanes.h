// Pieces of attention that holds one query in each lane, so that no sum crosses lanes.
#pragma once
#include "vectors.h"

// Calls `body.operator()<Rows>(first)` for tiles that cover `count` rows.
template <int Rows, class Body>
INLINE void by_tiles(Index first, Index count, const Body& body) {
  for (; first + Rows <= count; first += Rows) body.template operator()<Rows>(first);
  if constexpr (Rows > 1) by_tiles<Rows / 2>(first, count, body);
}

// Adding this rounds to a whole number, which is then the float's low bits.
INLINE Words rounded(Vec x) { return Words(x + 0x1.8p23f); }

// Sets the low halves of the words side by side in each lane.
template <int Group>
INLINE auto grouped(const Words (&codes)[Group]) {
  if constexpr (Group == 2) {
    return (codes[0] & 0xffff) | codes[1] << 16;
  } else {
    return __builtin_convertvector(codes[0], Shorts);
  }
}
