// The inner loop of a product with GGML's blocks, which meet groups of int8 activations. `kernels/integer.py` defines
// it. Powers of two for the groups' scales would save a multiplication, but double what the rounding costs in
// perplexity.
#pragma once
#include "grouped_tile.h"

// Lane i combines all the lanes of x[i].
template <class Combine>
INLINE Ints combine_each(Ints (&x)[kLanes], Combine combine) {
  const Ints evens = 2 * indices_from(0);
  UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    UNROLL for (int i = 0; i < count; i++) {
      x[i] = combine(__builtin_shuffle(x[2 * i], x[2 * i + 1], evens),
                     __builtin_shuffle(x[2 * i], x[2 * i + 1], evens + 1));
    }
  }
  return x[0];
}

// A tile's inputs are each row's scale, and then [group][row] of these.
template <int Group>
struct BlockInputs {
  int8_t codes[Group];
  int32_t start;  // of each dot product, to cancel the weights' `zero`
  float scale, total;

  static Index row_bytes(const Weight& weight) { return sizeof(float) + weight.inputs / Group * sizeof(BlockInputs); }

  static void pack(const Weight& weight, Index expert, TileRows x, uint8_t* tile) {
    BlockInputs* inputs = reinterpret_cast<BlockInputs*>(tile + x.count * sizeof(float));
    const int32_t* order = weight.order.data ? &weight.order[expert * weight.inputs] : nullptr;
    for (Index row = 0; row < x.count; row++) {
      const float peak = peak_of(x.starts[row], weight.inputs);
      store(tile + row * sizeof(float), peak / 127 + (peak - peak));  // NaN, unless the row is finite
      for (Index first = 0; first < weight.inputs; first += kLanes * Group) {
        const int size = std::min<Index>(kLanes * Group, weight.inputs - first);
        float reordered[kLanes * Group];
        for (Index i = 0; order && i < size; i++) reordered[i] = x.starts[row][order[first + i]];
        pack_groups(order ? reordered : x.starts[row] + first, size / Group, 127 / peak, weight.blocks->zero, x,
                    inputs + first / Group * x.count + row);
      }
    }
  }

 private:
  // Up to kLanes groups at once, so that each has a lane for its peak and its total.
  static INLINE void pack_groups(const float* values, int count, float gain, int zero, TileRows x, BlockInputs* to) {
    constexpr float kLeastGroupPeak = 0x1p-40f, kRounder = 0x1.8p23f;
    Ints lanes[kLanes];
    UNROLL for (int group = 0; group < kLanes; group++) {
      const float* from = values + std::min(group, count - 1) * Group;
      lanes[group] = Ints(magnitude(load(from)));
      UNROLL for (int i = kLanes; i < Group; i += kLanes) lanes[group] =
          larger(Ints(magnitude(load(from + i))), lanes[group]);
    }
    const Vec peaks = Vec(combine_each(lanes, [](Ints a, Ints b) { return larger(a, b); })) * gain;
    const Vec bounds = larger(peaks, splat(kLeastGroupPeak)), scales = bounds / splat(127);
    float inverses[kLanes];
    store(inverses, splat(127) / bounds);
    for (int group = 0; group < count; group++) {
      Words total = {};
      UNROLL for (int i = 0; i < Group; i += kLanes) {
        const float* from = values + group * Group + i;
        if (i % 16 == 0) __builtin_prefetch(from + x.ahead, 0, 2);
        const Words codes =
            Words(fused(load(from) * gain, splat(inverses[group]), splat(kRounder))) - Words(splat(kRounder));
        store_low_bytes(to[group * x.count].codes + i, codes);
        total += codes;
      }
      lanes[group] = Ints(total);
    }
    const Ints totals = combine_each(lanes, [](Ints a, Ints b) { return Ints(Words(a) + Words(b)); });
    const Vec scaled = __builtin_convertvector(totals, Vec) * scales;
    const Ints starts = Ints(-zero * Words(totals));
    for (int group = 0; group < count; group++, to += x.count) {
      to->start = starts[group], to->scale = scales[group], to->total = scaled[group];
    }
  }

  static INLINE void store_low_bytes(int8_t* to, Words codes) {
    typedef int8_t Codes __attribute__((vector_size(kLanes)));
    store(to, __builtin_convertvector(__builtin_convertvector(codes, Shorts), Codes));
  }
};

template <int Form>
struct BlockTile : BlockInputs<kBlockForms[Form].group> {
  using Block = PanelBlock<Form>;
  static constexpr BlockForm kForm = Block::kForm;
  using Inputs = BlockInputs<kForm.group>;
  // Six rows keep their dot products and their sums in 32 registers. Eight still beat two tiles of four.
  static constexpr int kRows = !SmallDot::kNative ? 2 : kRegisters / 4, kBestRows = std::min(kRows, 6);
  static constexpr int kSteps = kForm.group / 4, kRunGroups = kRunInputs / kForm.group;

  template <int Rows, int Panels>
  static void multiply(const Tile& tile) {
    constexpr int kRuns = kForm.size / kRunInputs, kRunBytes = kForm.packed_bytes() / kRuns;
    const Inputs* inputs = reinterpret_cast<const Inputs*>(tile.x + Rows * sizeof(float));
    const uint8_t *block = tile.weights, *ahead = tile.ahead;
    const Index gap = tile.weight_gap, ahead_step = 2 * tile.ahead_step;
    TileSums<Rows, Panels> sums = {};
    for (Index first = 0; first < tile.depth; first += kForm.size, block += kForm.packed_bytes()) {
      _Pragma("GCC unroll 1") for (int run = 0; run < kRuns; run++, inputs += kRunGroups * Rows, ahead += ahead_step) {
        UNROLL for (int panel = 0; panel < Panels; panel++) {
          if constexpr (Panels > 1) {
            _Pragma("GCC unroll 32") for (int line = 0; line < kRunBytes; line += 64)
                prefetch_weights<Panels>(ahead + panel * gap + line, tile.transient);
          } else {
            for (Index line = 0; line < ahead_step; line += 64) __builtin_prefetch(ahead + line);
          }
          UNROLL for (int part = 0; part < kRunGroups; part++) {
            add_group<Rows>(inputs + part * Rows, block + panel * gap, run, part, sums[panel]);
            asm("" ::: "memory");  // or GCC keeps the broadcasts, in more registers than there are
          }
        }
      }
    }
    UNROLL for (int panel = 0; panel < Panels; panel++) {
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < 2; v++) sums[panel][row][v] *= load<float>(tile.x + row * sizeof(float));
      }
    }
    tile.write(sums);
  }

  template <int Rows>
  static INLINE void add_group(const Inputs* inputs, const uint8_t* block, int run, int part, Vec (&sums)[Rows][2]) {
    const uint8_t* codes = block + kForm.codes_at() + run * kForm.run_bytes();
    Ints dots[Rows][2];
    UNROLL for (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = inputs[row].start + Ints{};
    if constexpr (SmallDot::kParts == 1) {
      add_steps(inputs, codes, part, 0, kSteps, dots, [](Ints levels) { return levels; });
    } else {
      add_in_halves(inputs, codes, part, dots);
    }
    const int group = run * kRunGroups + part;
    const Vec scales[] = {Block::group_scales(block, group, 0), Block::group_scales(block, group, 1)};
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < 2; v++) sums[row][v] =
          fused(__builtin_convertvector(dots[row][v], Vec), inputs[row].scale * scales[v], sums[row][v]);
    }
    if constexpr (kForm.offsets) {
      const Vec offsets[] = {Block::group_offsets(block, group, 0), Block::group_offsets(block, group, 1)};
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < 2; v++) sums[row][v] = fused(splat(inputs[row].total), offsets[v], sums[row][v]);
      }
    }
  }

  template <int Rows, class Take>
  static INLINE void add_steps(const Inputs* inputs, const uint8_t* codes, int part, int first, int count,
                               Ints (&dots)[Rows][2], Take take) {
    UNROLL for (int step = first; step < first + count; step++) {
      Ints levels[2];
      UNROLL for (int v = 0; v < 2; v++) levels[v] = take(Block::levels(codes, part * kSteps + step, v));
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < 2; v++) dots[row][v] =
            SmallDot::add(dots[row][v], levels[v], inputs[row].codes + 4 * step);
      }
      asm("" ::: "memory");  // or GCC unpacks far ahead, and spills
    }
  }

  // Without VNNI, as many steps at a time as int16 sums can hold. Levels of a whole byte go a nibble at a time.
  template <int Rows>
  static INLINE void add_in_halves(const Inputs* inputs, const uint8_t* codes, int part, Ints (&dots)[Rows][2]) {
    constexpr int kLevelBits = kForm.level_bits(), kBits = kLevelBits == 8 ? 4 : kLevelBits, kAtOnce = 128 >> kBits;
    UNROLL for (int bit = 0; bit < kLevelBits; bit += kBits) {
      UNROLL for (int step = 0; step < kSteps; step += kAtOnce) {
        Ints halves[Rows][2] = {};
        add_steps(inputs, codes, part, step, kAtOnce, halves,
                  [=](Ints levels) { return kBits == kLevelBits ? levels : levels >> bit & 0x0f0f0f0f; });
        UNROLL for (int row = 0; row < Rows; row++) {
          UNROLL for (int v = 0; v < 2; v++) dots[row][v] += SmallDot::total(halves[row][v]) << bit;
        }
      }
    }
  }
};

constexpr auto kBlockKernels = for_each_form([]<int Form> { return &kTileKernels<BlockTile<Form>>; });
