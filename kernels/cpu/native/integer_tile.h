// The inner loop of an integer product. A span's dot products are exact, so no instruction set can differ in them.
// Each is scaled and added to its float sum, span by span. The activations that were taken out as outliers follow.
#pragma once
#include <span>
#include <variant>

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

// A tile's inputs are [span][row] of `Inputs`, and then its `Outliers` if the scheme has any.
template <class Scheme>
struct IntegerTile {
  using Code = typename Scheme::Code;
  using Lanes = Dot<Code>;
  static constexpr int kGroup = Lanes::kGroup, kGroupCodes = kPanel * kGroup;
  static constexpr int kRows = kGroup == 4 ? kShortTileRows : kTileRows;

  struct Inputs {
    typename Lanes::Input codes[Scheme::kSpan];
    float scale;
    [[no_unique_address]] std::conditional_t<Lanes::kOffset != 0, int32_t, std::monostate> start;  // see `start_of`
  };

  // Of each dot product, to cancel the weights' offset.
  static INLINE int32_t start_of(const Inputs& inputs) {
    if constexpr (Lanes::kOffset) return inputs.start;
    return 0;
  }

  // One list for all of a tile's rows, so that a tile with none pays one branch.
  struct Outliers {
    struct Entry {
      uint32_t row : 4, k : 28;
      float value;
    };
    int32_t count;
    Entry entries[];
  };
  static_assert(kTileRows <= 16);

  static Index spans(const Weight& weight) { return ceil_div(weight.depth, Scheme::kSpan); }

  static Index row_bytes(const Weight& weight) {
    Index span_bytes = sizeof(Inputs) + Scheme::kMostOutliers * sizeof(typename Outliers::Entry);
    return spans(weight) * span_bytes + (Scheme::kMostOutliers ? sizeof(Outliers) : 0);
  }

  // Each stage of a span takes every row in turn, so that their long chains of dependent steps overlap.
  static void pack(const Weight& weight, Index expert, TileRows x, uint8_t* tile) {
    const Index rows = x.count;
    Inputs* inputs = reinterpret_cast<Inputs*>(tile);
    Outliers* outliers = reinterpret_cast<Outliers*>(tile + spans(weight) * rows * sizeof(Inputs));
    if (Scheme::kMostOutliers) outliers->count = 0;
    const float* equalizers = weight.equalizers_of(expert);
    auto pack_span = [&](Index first, Index size, Index left) __attribute__((always_inline)) {
      alignas(64) float blocks[kRows][Scheme::kSpan];
      float peaks[kRows];
      Scaling scalings[kRows];
      for (Index row = 0; row < rows; row++) {
        const float* from = x.starts[row] + first;
        fill_block<Scheme>(blocks[row], size, [=](Index i) {
          __builtin_prefetch(from + i + x.ahead, 0, 2);
          return load_up_to(from + i, left - i) * load_up_to(equalizers + first + i, left - i);
        });
        peaks[row] = peak_without_outliers<Scheme>(blocks[row], size, [=](Index i, float value) {
          outliers->entries[outliers->count++] = {uint32_t(row), uint32_t(first + i), value};
        });
      }
      for (Index row = 0; row < rows; row++) scalings[row] = scaling_of<Scheme>(blocks[row], size, peaks[row]);
      for (Index row = 0; row < rows; row++) {
        write_codes(blocks[row], size, scalings[row], inputs[row].codes);
        inputs[row].scale = scalings[row].scale;
        if constexpr (Lanes::kOffset) inputs[row].start = -Lanes::kOffset * add_codes(inputs[row].codes, size)[0];
      }
    };
    // Whole spans have a constant size, which unrolls their loops.
    Index first = 0;
    for (; first + Scheme::kSpan <= weight.inputs; first += Scheme::kSpan, inputs += rows) {
      pack_span(first, Scheme::kSpan, Scheme::kSpan);
    }
    if (first < weight.depth) pack_span(first, weight.depth - first, weight.inputs - first);
  }

  template <int Rows, int Panels>
  static void multiply(const Tile& tile) {
    const Inputs* inputs = reinterpret_cast<const Inputs*>(tile.x);
    const Code* weights = reinterpret_cast<const Code*>(tile.weights);
    const uint8_t* ahead = tile.ahead;
    // With a branch for the first span instead, GCC copies the dot products from register to register.
    TileSums<Rows, Panels> sums = {};
    const Index gap = tile.weight_gap, ahead_step = tile.ahead_step * kGroup;
    for (Index first = 0; first < tile.depth; first += Scheme::kSpan, inputs += Rows) {
      const float* scales = tile.scales + size_t(first) / Scheme::kBlock * kPanel;
      Ints low[Panels][Rows], high[Panels][Rows];
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        __builtin_prefetch(scales + panel * tile.scale_gap + kScalesAhead);
        UNROLL for (int row = 0; row < Rows; row++) {
          low[panel][row] = high[panel][row] = start_of(inputs[row]) + Ints{};
        }
      }
      const Index size = std::min<Index>(Scheme::kSpan, tile.depth - first);
      if (size <= 0) __builtin_unreachable();  // else GCC keeps the sums in memory
      for (Index k = 0; k < size; k += kGroup, weights += kGroupCodes, ahead += ahead_step) {
        // The next span's inputs are too many short runs for the processor to foresee.
        if constexpr (Rows > kManyRows) __builtin_prefetch(inputs[Rows].codes + k * Rows);
        UNROLL for (int panel = 0; panel < Panels; panel++) {
          UNROLL for (size_t line = 0; line < kGroupCodes * sizeof(Code); line += 64) {
            prefetch_weights<Panels>(ahead + panel * gap + line, tile.transient);
          }
          const Code* own = weights + panel * (gap / Index(sizeof(Code)));
          auto w_low = Lanes::read(own), w_high = Lanes::read(own + kGroupCodes / 2);
          UNROLL for (int row = 0; row < Rows; row++) {
            low[panel][row] = Lanes::add(low[panel][row], w_low, inputs[row].codes + k);
            high[panel][row] = Lanes::add(high[panel][row], w_high, inputs[row].codes + k);
          }
        }
      }
      auto fold = [](Vec& sum, Ints dots, Vec scale) { sum = fused(__builtin_convertvector(dots, Vec), scale, sum); };
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        const float* own = scales + panel * tile.scale_gap;
        const Vec low_scales = load(own), high_scales = load(own + kLanes);
        UNROLL for (int row = 0; row < Rows; row++) {
          const Vec scale = splat(inputs[row].scale);
          fold(sums[panel][row][0], low[panel][row], scale * low_scales);
          fold(sums[panel][row][1], high[panel][row], scale * high_scales);
        }
      }
    }
    tile.write(sums);
    if constexpr (Scheme::kMostOutliers) {
      const Outliers& outliers = *reinterpret_cast<const Outliers*>(inputs);
      if (outliers.count) add_outliers(tile, outliers, Rows, Panels);
    }
  }

  __attribute__((noinline)) static void add_outliers(const Tile& tile, const Outliers& outliers, int rows, int panels) {
    static constexpr int16_t kPicks[] = {0, 1, 0};  // from either start, a group that picks one code out of a lane's
    static_assert(kGroup <= 2);
    for (int panel = 0; panel < panels; panel++) {
      const Code* weights = reinterpret_cast<const Code*>(tile.weights + panel * tile.weight_gap);
      const float* scales = tile.scales + panel * tile.scale_gap;
      float* panel_sums = tile.sums + panel * rows * kPanel;
      for (const auto& entry : std::span(outliers.entries, outliers.count)) {
        const uint32_t k = entry.k, within = k % kGroup;
        const Vec value = splat(entry.value);
        float* sums = panel_sums + entry.row * kPanel;
        UNROLL for (int column = 0; column < kPanel; column += kLanes) {
          auto group = Lanes::read(weights + Index(k - within) * kPanel + column * kGroup);
          Vec codes = __builtin_convertvector(Lanes::add(Ints{}, group, kPicks + 1 - within), Vec);
          Vec w = codes * load(scales + k / Scheme::kBlock * kPanel + column);
          store(sums + column, fused(value, w, load(sums + column)));
        }
      }
    }
  }

  static constexpr int kScalesAhead = 8 * kPanel, kManyRows = 6;
};
