// Rounds weights to 4 bits, for `--quantize int4`. Each group tries a few grids and keeps the one that fits best.
#pragma once
#include "formats.h"
#include "op.h"

constexpr int kRoundedGroup = 32;

// A lane for each of several groups.
struct Grid {
  Vec steps, zero;  // steps in the group's range, and the code of zero
  INLINE Vec level(Vec x) const { return smaller(larger(nearest_whole(x * steps), -zero), 15.0f - zero); }
};

// `x` is divided by its range. Returns the scale that leaves the least squared error.
INLINE Vec fit_grid(const Vec (&x)[kRoundedGroup], Vec middle, Grid& best) {
  static constexpr float kSteps[] = {15.0f, 14.6f, 14.8f, 15.2f, 15.4f, 15.6f, 15.9f, 16.3f};
  constexpr int kAtOnce = kRegisters / 8;  // so that their sums do not wait on one another
  Vec best_gain = splat(-1), best_scale{};
  for (const float* steps = kSteps; steps < std::end(kSteps); steps += kAtOnce) {
    Grid grids[kAtOnce];
    Vec along[kAtOnce], length[kAtOnce];
    UNROLL for (int g = 0; g < kAtOnce; g++) {
      grids[g] = {splat(steps[g]), smaller(larger(nearest_whole(7.5f - middle * steps[g]), Vec{}), splat(15))};
      along[g] = Vec{}, length[g] = splat(1e-30f);
    }
    for (Vec value : x) {
      UNROLL for (int g = 0; g < kAtOnce; g++) {
        Vec level = grids[g].level(value);
        along[g] = fused(level, value, along[g]), length[g] = fused(level, level, length[g]);
      }
    }
    UNROLL for (int g = 0; g < kAtOnce; g++) {
      Vec scale = along[g] / length[g];
      Ints better = scale * along[g] > best_gain;
      best = {better ? grids[g].steps : best.steps, better ? grids[g].zero : best.zero};
      best_scale = better ? scale : best_scale, best_gain = better ? scale * along[g] : best_gain;
    }
  }
  return best_scale;
}

// Up to kLanes consecutive groups.
template <class Format>
void round_groups(const void* matrix, Index first, Index count, uint8_t* codes, float* scales, uint8_t* zeros) {
  const auto* values = static_cast<const typename Format::Stored*>(matrix) + first * kRoundedGroup;
  Vec x[kRoundedGroup], low{}, high{};
  for (int i = 0; i < kRoundedGroup; i += kLanes) {
    Vec square[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; lane++) {
      square[lane] = Format::widen(values + std::min<Index>(lane, count - 1) * kRoundedGroup + i);
    }
    interleave(square);
    UNROLL for (int k = 0; k < kLanes; k++) {
      x[i + k] = square[k], low = smaller(square[k], low), high = larger(square[k], high);
    }
  }
  Vec range = larger(high - low, splat(0x1p-100f)), inverse = 1.0f / range;
  UNROLL for (Vec& value : x) value *= inverse;
  Grid grid{};
  store_up_to(scales + first, fit_grid(x, (low + high) * inverse * 0.5f, grid) * range, count);
  Words words[kRoundedGroup / 8] = {};
  UNROLL for (int word = 0; word < kRoundedGroup / 8; word++) {
    UNROLL for (int i = 0; i < 8; i++) {
      words[word] |= Words(__builtin_convertvector(grid.level(x[8 * word + i]) + grid.zero, Ints)) << 4 * i;
    }
  }
  interleave(words);
  std::memcpy(codes + first * kRoundedGroup / 2, words, count * kRoundedGroup / 2);
  Ints whole = __builtin_convertvector(grid.zero, Ints);
  for (Index lane = 0; lane < count; lane++) zeros[first + lane] = uint8_t(whole[lane]);
}

inline Op round_to_groups(Context, Arguments in) {
  constexpr Index kTaskGroups = 512;
  const Argument& values = in.contiguous();
  Array<uint8_t> codes = in.array<uint8_t>();
  Array<float> scales = in.array<float>();
  Array<uint8_t> zeros = in.array<uint8_t>();
  const Index groups = scales.size, size = Arguments::elements(values);
  const Type type = values.type;
  require(type == Type::F32 || type == Type::F16 || type == Type::Bf16, "only floats can be rounded");
  require(size == groups * kRoundedGroup && 2 * codes.size == size && zeros.size == groups, "the groups are misshapen");
  auto round = type == Type::F32 ? round_groups<F32> : type == Type::F16 ? round_groups<F16> : round_groups<Bf16>;
  auto body = [&](Index task, int) {
    const Index end = std::min((task + 1) * kTaskGroups, groups);
    for (Index first = task * kTaskGroups; first < end; first += kLanes) {
      round(reinterpret_cast<const void*>(values.value), first, std::min<Index>(kLanes, end - first), codes.data,
            scales.data, zeros.data);
    }
  };
  co_yield Tasks(ceil_div(groups, kTaskGroups), body);
}
