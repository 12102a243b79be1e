// A tile is a few rows times a few panels, with its sums in registers. Each arithmetic has its own kernels for it.
#pragma once
#include <array>

#include "weights.h"

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
// With few rows, one panel has too few chains to hide a multiplication's latency, and too few reads in flight.
constexpr int kStreams = 2, kStreamRows = kTileRows / kStreams;

struct Tile {
  const uint8_t* x;  // as `pack_row` wrote it
  const uint8_t* weights;
  const float* scales;
  Index depth, scale_block, group_size;
  Index weight_gap, scale_gap;  // from one of the tile's panels to the next
  const uint8_t* ahead;         // where to prefetch
  Index ahead_step;             // and how far that moves with each k, or with each 16 of 4-bit codes
  float* sums;                  // [panel][row][column]
};

struct TileKernels {
  Index (*row_bytes)(const Weight&);
  void (*pack_row)(const Weight&, Index expert, const float* x, uint8_t* tile, Index row, Index rows);
  // Each at its row count less one.
  std::array<void (*)(const Tile&), kTileRows> one_panel;
  std::array<void (*)(const Tile&), kStreamRows> streams;
};

template <class Kind>
constexpr TileKernels kTileKernels =
    []<int... Row, int... Few>(std::integer_sequence<int, Row...>, std::integer_sequence<int, Few...>) {
      return TileKernels{Kind::row_bytes,
                         Kind::pack_row,
                         {Kind::template multiply<Row + 1, 1>...},
                         {Kind::template multiply<Few + 1, kStreams>...}};
    }(std::make_integer_sequence<int, kTileRows>(), std::make_integer_sequence<int, kStreamRows>());
