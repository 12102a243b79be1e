// Rounds weights to 4 bits, for `--quantize int4`. Each group tries a few grids and keeps the one that fits best.
#pragma once
#include "op.h"

constexpr int kRoundedGroup = 32;

// A lane for each of several groups.
struct Grid {
  Vec steps, zero;  // steps in the group's range, and the code of zero
  INLINE Vec level(Vec x) const { return smaller(larger(nearest_whole(x * steps), -zero), 15.0f - zero); }
};

// `x` is divided by its range. Returns the scale that leaves the least squared error.
inline Vec fit_grid(const Vec (&x)[kRoundedGroup], Vec middle, Grid& best) {
  Vec best_gain = splat(-1), best_scale{};
  for (float steps : {15.0f, 14.6f, 14.8f, 15.2f, 15.4f, 15.6f, 15.9f, 16.3f}) {
    Grid grid{splat(steps), smaller(larger(nearest_whole(7.5f - middle * steps), Vec{}), splat(15))};
    Vec along{}, length = splat(1e-30f);
    for (Vec value : x) {
      Vec level = grid.level(value);
      along = fused(level, value, along), length = fused(level, level, length);
    }
    Vec scale = along / length;
    Ints better = scale * along > best_gain;
    best = {better ? grid.steps : best.steps, better ? grid.zero : best.zero};
    best_scale = better ? scale : best_scale, best_gain = better ? scale * along : best_gain;
  }
  return best_scale;
}

inline Op round_to_groups(Context, Arguments in) {
  Array<float> values = in.array<float>();
  Array<uint8_t> codes = in.array<uint8_t>();
  Array<float> scales = in.array<float>();
  Array<uint8_t> zeros = in.array<uint8_t>();
  const Index groups = scales.size;
  require(values.size == groups * kRoundedGroup && 2 * codes.size == values.size && zeros.size == groups,
          "the groups are misshapen");
  auto body = [&](Index task, int) {
    const Index first = task * kLanes, count = std::min<Index>(kLanes, groups - first);
    float turned[kRoundedGroup][kLanes] = {};
    for (Index lane = 0; lane < count; lane++) {
      UNROLL for (int i = 0; i < kRoundedGroup; i++) turned[i][lane] = values[(first + lane) * kRoundedGroup + i];
    }
    Vec x[kRoundedGroup], low{}, high{};
    for (int i = 0; i < kRoundedGroup; i++) x[i] = load(turned[i]), low = smaller(x[i], low), high = larger(x[i], high);
    Vec range = larger(high - low, splat(0x1p-100f)), inverse = 1.0f / range;
    for (Vec& value : x) value *= inverse;
    Grid grid{};
    store_up_to(&scales[first], fit_grid(x, (low + high) * inverse * 0.5f, grid) * range, count);
    Words words[kRoundedGroup / 8] = {};
    for (int i = 0; i < kRoundedGroup; i++)
      words[i / 8] |= Words(__builtin_convertvector(grid.level(x[i]) + grid.zero, Ints)) << i % 8 * 4;
    for (Index lane = 0; lane < count; lane++) {
      zeros[first + lane] = uint8_t(grid.zero[lane]);
      for (int i = 0; i < kRoundedGroup / 8; i++)
        store(&codes[(first + lane) * kRoundedGroup / 2 + 4 * i], uint32_t(words[i][lane]));
    }
  };
  co_yield Tasks(ceil_div(groups, kLanes), body);
}
