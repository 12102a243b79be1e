// The inner loop of every matrix product: a few rows times a few panels, each output one FMA chain over K.
#pragma once
#include <array>

#include "weights.h"

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
// With few rows, one panel has too few chains to hide the FMA's latency, and too few reads in flight.
constexpr int kStreams = 2, kStreamRows = kTileRows / kStreams;

struct Tile {
  const float* x;  // [k / kDepthStep][row][k % kDepthStep]
  const uint8_t* weights;
  const float* scales;
  Index depth, scale_block;
  Index weight_gap, scale_gap;  // from one of the tile's panels to the next
  const uint8_t* ahead;         // where to prefetch
  Index ahead_step;             // and how far that moves with each k
  float* sums;                  // [panel][row][column]
};

template <class Format, bool BlockScaled, int Rows, int Panels>
void multiply_tile(const Tile& tile) {
  using Stored = typename Format::Stored;
  Vec low[Panels][Rows] = {}, high[Panels][Rows] = {};
  const float* x = tile.x;
  const uint8_t *weights = tile.weights, *ahead = tile.ahead;
  const Index gap = tile.weight_gap, ahead_step = tile.ahead_step;
  const float* scales = tile.scales;
  for (Index first = 0, block_end = tile.scale_block; first < tile.depth; first += kDepthStep) {
    if (BlockScaled && first == block_end) scales += kPanel, block_end += tile.scale_block;
    for (const float* end = x + kDepthStep; x < end; x++, weights += kPanel * sizeof(Stored), ahead += ahead_step) {
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        __builtin_prefetch(ahead + panel * gap);
        VecPair w = widen_panel<Format>(reinterpret_cast<const Stored*>(weights + panel * gap));
        if constexpr (BlockScaled) {
          w.low *= load(scales + panel * tile.scale_gap);
          w.high *= load(scales + panel * tile.scale_gap + kLanes);
        }
        UNROLL for (int row = 0; row < Rows; row++) {
          Vec value = splat(x[row * kDepthStep]);
          low[panel][row] = fused(value, w.low, low[panel][row]);
          high[panel][row] = fused(value, w.high, high[panel][row]);
        }
      }
    }
    x += (Rows - 1) * kDepthStep;
  }
  Vec* sums = reinterpret_cast<Vec*>(tile.sums);
  UNROLL for (int panel = 0; panel < Panels; panel++) {
    UNROLL for (int row = 0; row < Rows; row++)* sums++ = low[panel][row], *sums++ = high[panel][row];
  }
}

// One format's kernels, each at its row count less one.
struct TileKernels {
  std::array<void (*)(const Tile&), kTileRows> one_panel;
  std::array<void (*)(const Tile&), kStreamRows> streams;
};

template <class Format, bool BlockScaled = false>
constexpr TileKernels kTileKernels =
    []<int... Row, int... Few>(std::integer_sequence<int, Row...>, std::integer_sequence<int, Few...>) {
      return TileKernels{{multiply_tile<Format, BlockScaled, Row + 1, 1>...},
                         {multiply_tile<Format, BlockScaled, Few + 1, kStreams>...}};
    }(std::make_integer_sequence<int, kTileRows>(), std::make_integer_sequence<int, kStreamRows>());

inline const TileKernels& tile_kernels(const Weight& weight) {
  if (weight.type == Type::E4m3) return weight.scale_block ? kTileKernels<E4m3, true> : kTileKernels<E4m3>;
  if (weight.type == Type::I8) return weight.scale_block ? kTileKernels<I8, true> : kTileKernels<I8>;
  if (weight.type == Type::Bf16) return kTileKernels<Bf16>;
  return weight.type == Type::F16 ? kTileKernels<F16> : kTileKernels<F32>;
}
