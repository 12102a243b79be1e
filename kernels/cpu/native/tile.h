// A tile is a few rows times a few panels, with its sums in registers. Each arithmetic has its own kernels for it.
#pragma once
#include <array>

#include "weights.h"

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
// For dot products of bytes, which end so often that their float sums are best kept in registers too.
constexpr int kShortTileRows = kRegisters == 32 ? 8 : 6;
// With few rows, one panel has too few chains to hide a multiplication's latency, and too few reads in flight.
constexpr int kStreams = 2;
constexpr int kInputsAhead = 512;  // how far to prefetch along a row

// Gives each lane the sum of the codes, or with `Apart`, of those whose index agrees with the lane's in that bit.
template <int Apart = 0>
INLINE Ints add_codes(const int8_t* codes, Index size) {
  Ints sums{};
  UNROLL for (Index i = 0; i < size; i += kLanes) sums += bytes_to_ints(codes + i);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    if (half != Apart) sums += __builtin_shuffle(sums, indices_from(0) ^ half);
  }
  return sums;
}

template <int Rows, int Panels>
using TileSums = Vec[Panels][Rows][2];

// The inputs of a tile, before they are packed.
struct TileRows {
  const float* const* starts;
  Index count;
  Index ahead;  // from an input to one that will be packed soon
};

struct Tile {
  const uint8_t* x;  // as `pack` wrote it
  const uint8_t* weights;
  const float* scales;
  Index depth, scale_block, group_size;
  Index weight_gap, scale_gap;  // from one of the tile's panels to the next
  const uint8_t* ahead;         // where to prefetch
  Index ahead_step;             // and how far that moves with each k, or with each 16 of 4-bit codes
  bool transient;               // see `prefetch_weights`
  float* sums;                  // [panel][row][column]

  // A vector at a time, since GCC keeps in memory an array that is copied whole.
  template <int Rows, int Panels>
  INLINE void write(const TileSums<Rows, Panels>& from) const {
    float* to = sums;
    UNROLL for (int panel = 0; panel < Panels; panel++) {
      UNROLL for (int row = 0; row < Rows; row++, to += kPanel) {
        store(to, from[panel][row][0]), store(to + kLanes, from[panel][row][1]);
      }
    }
  }
};

// Transient weights pass by the outer caches, and leave them to the KV cache, the activations and the router.
template <int Panels>
INLINE void prefetch_weights(const uint8_t* line, bool transient) {
  if (Panels > 1 && transient) return __builtin_prefetch(line, 0, 0);
  __builtin_prefetch(line);
}

struct TileKernels {
  Index (*row_bytes)(const Weight&);
  void (*pack)(const Weight&, Index expert, TileRows x, uint8_t* tile);
  int rows, best_rows;  // of the tallest tile, and of the fastest where the rows need more than two
  // Each at its row count less one.
  std::array<void (*)(const Tile&), kTileRows> one_panel;
  std::array<void (*)(const Tile&), kTileRows / kStreams> streams;
};

template <class Kind>
constexpr int kBestRows = [] {
  if constexpr (requires { Kind::kBestRows; }) return Kind::kBestRows;
  return Kind::kRows;
}();

template <class Kind>
constexpr TileKernels kTileKernels =
    []<int... Row, int... Few>(std::integer_sequence<int, Row...>, std::integer_sequence<int, Few...>) {
      return TileKernels{Kind::row_bytes,
                         Kind::pack,
                         Kind::kRows,
                         kBestRows<Kind>,
                         {Kind::template multiply<Row + 1, 1>...},
                         {Kind::template multiply<Few + 1, kStreams>...}};
    }(std::make_integer_sequence<int, Kind::kRows>(), std::make_integer_sequence<int, Kind::kRows / kStreams>());
