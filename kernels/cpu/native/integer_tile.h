// The inner loop of an integer product. A block's dot products are exact, so no instruction set can differ in them.
// Each is scaled and added to its float sum, block by block.
#pragma once
#include "quantize.h"
#include "tile.h"

// How this instruction set multiplies codes. Each lane takes a group of consecutive inputs of one column at a time.
template <class Code>
struct Dot {
  using Input = int16_t;
  static constexpr int kGroup = kShortGroup, kOffset = 0;
  static INLINE ShortGroups read(const Code* w) { return sizeof *w == 2 ? load<ShortGroups>(w) : bytes_to_groups(w); }
  static INLINE Ints add(Ints sums, ShortGroups w, const Input* x) { return dot_shorts(sums, w, x); }
};

#if defined(LOCKSTEP_BYTE_OFFSET)
template <>
struct Dot<int8_t> {
  using Input = int8_t;
  static constexpr int kGroup = 4, kOffset = LOCKSTEP_BYTE_OFFSET;  // which x86 needs added to each weight
  static INLINE Ints read(const int8_t* w) { return load<Ints>(w); }
  static INLINE Ints add(Ints sums, Ints w, const Input* x) { return dot_bytes(sums, w, x); }
};
#endif

// A tile's inputs are [block][row] of `Inputs`.
template <class Scheme>
struct IntegerTile {
  using Code = typename Scheme::Code;
  using Lanes = Dot<Code>;
  static constexpr int kGroup = Lanes::kGroup, kGroupCodes = kPanel * kGroup;

  struct Inputs {
    typename Lanes::Input codes[Scheme::kBlock];
    float scale;
    int32_t start;  // of each dot product, to cancel the weights' offset
  };

  static Index row_bytes(const Weight& weight) { return weight.scale_rows * sizeof(Inputs); }

  static void pack_row(const Weight& weight, Index, const float* x, uint8_t* tile, Index row, Index rows) {
    Inputs* inputs = reinterpret_cast<Inputs*>(tile) + row;
    for (Index first = 0; first < weight.depth; first += Scheme::kBlock, inputs += rows) {
      const Index size = std::min<Index>(Scheme::kBlock, weight.depth - first), left = weight.inputs - first;
      const float *values = x + first, *equalizers = &weight.equalizers[first];
      inputs->scale = quantize_block<Scheme>(size, inputs->codes, [=](Index i) {
        return load_up_to(values + i, left - i) * load_up_to(equalizers + i, left - i);
      });
      if constexpr (Lanes::kOffset) {
        int32_t total = 0;
        for (Index i = 0; i < size; i += Scheme::kStep) {
          for (int j = 0; j < Scheme::kStep; j++) total += inputs->codes[i + j];
        }
        inputs->start = -Lanes::kOffset * total;
      }
    }
  }

  template <int Rows, int Panels>
  static void multiply(const Tile& tile) {
    const Inputs* inputs = reinterpret_cast<const Inputs*>(tile.x);
    const Code* weights = reinterpret_cast<const Code*>(tile.weights);
    const uint8_t* ahead = tile.ahead;
    const float* scales = tile.scales;
    const Index gap = tile.weight_gap, ahead_step = tile.ahead_step * kGroup;
    for (Index first = 0; first < tile.depth; first += Scheme::kBlock, inputs += Rows, scales += kPanel) {
      Ints low[Panels][Rows], high[Panels][Rows];
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        __builtin_prefetch(scales + panel * tile.scale_gap + kScalesAhead);
        UNROLL for (int row = 0; row < Rows; row++) {
          low[panel][row] = high[panel][row] = (Lanes::kOffset ? inputs[row].start : 0) + Ints{};
        }
      }
      const Index size = std::min<Index>(Scheme::kBlock, tile.depth - first);
      if (size <= 0) __builtin_unreachable();  // else GCC keeps the sums in memory
      for (Index k = 0; k < size; k += kGroup, weights += kGroupCodes, ahead += ahead_step) {
        UNROLL for (int panel = 0; panel < Panels; panel++) {
          UNROLL for (size_t line = 0; line < kGroupCodes * sizeof(Code); line += 64) {
            __builtin_prefetch(ahead + panel * gap + line);
          }
          const Code* own = weights + panel * (gap / Index(sizeof(Code)));
          auto w_low = Lanes::read(own), w_high = Lanes::read(own + kGroupCodes / 2);
          UNROLL for (int row = 0; row < Rows; row++) {
            low[panel][row] = Lanes::add(low[panel][row], w_low, inputs[row].codes + k);
            high[panel][row] = Lanes::add(high[panel][row], w_high, inputs[row].codes + k);
          }
        }
      }
      Vec* sums = reinterpret_cast<Vec*>(tile.sums);
      auto fold = [&](Ints dots, Vec scale) {
        *sums = fused(__builtin_convertvector(dots, Vec), scale, first ? *sums : Vec{});
        sums++;
      };
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        UNROLL for (int row = 0; row < Rows; row++) {
          fold(low[panel][row], inputs[row].scale * load(scales + panel * tile.scale_gap));
          fold(high[panel][row], inputs[row].scale * load(scales + panel * tile.scale_gap + kLanes));
        }
      }
    }
  }

  static constexpr int kScalesAhead = 8 * kPanel;
};
