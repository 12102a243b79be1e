// The inner loop of a float product: each output is one FMA chain over K.
#pragma once
#include "tile.h"

struct VecPair {
  Vec low, high;
};

template <class Format>
INLINE VecPair widen_panel(const typename Format::Stored* from) {
  if constexpr (std::is_same_v<Format, Bf16>) {
    Words both = load<Words>(from);
    return {Vec(both << 16), Vec(both & 0xffff0000)};
  } else {
    return {Format::widen(from), Format::widen(from + kLanes)};
  }
}

// A tile's inputs are [k / kDepthStep][row][k % kDepthStep].
template <class Format, bool BlockScaled = false>
struct FloatTile {
  static constexpr int kRows = kTileRows;

  static Index row_bytes(const Weight& weight) { return weight.depth * sizeof(float); }

  static void pack(const Weight& weight, Index, TileRows x, uint8_t* tile) {
    for (Index row = 0; row < x.count; row++) pack_row(weight, x.starts[row], tile, row, x.count);
  }

  static void pack_row(const Weight& weight, const float* x, uint8_t* tile, Index row, Index rows) {
    float* to = reinterpret_cast<float*>(tile) + row * kDepthStep;
    for (Index k = 0, depth = weight.depth, inputs = weight.inputs; k < depth; k += kLanes) {
      store(to + k / kDepthStep * rows * kDepthStep + k % kDepthStep, load_up_to(x + k, inputs - k));
    }
  }

  template <int Rows, int Panels>
  static void multiply(const Tile& tile) {
    using Stored = typename Format::Stored;
    Vec low[Panels][Rows] = {}, high[Panels][Rows] = {};
    const float* x = reinterpret_cast<const float*>(tile.x);
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    const Index gap = tile.weight_gap, ahead_step = tile.ahead_step;
    const float* scales = tile.scales;
    for (Index first = 0, block_end = tile.scale_block; first < tile.depth; first += kDepthStep) {
      if (BlockScaled && first == block_end) scales += kPanel, block_end += tile.scale_block;
      for (const float* end = x + kDepthStep; x < end; x++, weights += kPanel * sizeof(Stored), ahead += ahead_step) {
        UNROLL for (int panel = 0; panel < Panels; panel++) {
          prefetch_weights<Panels>(ahead + panel * gap, tile.transient);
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
};
