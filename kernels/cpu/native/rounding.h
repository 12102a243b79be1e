// Rounds weights for `--quantize int4`. Each group tries a few grids and keeps the one that fits best.
#pragma once
#include "blocks.h"
#include "formats.h"
#include "op.h"

constexpr int kRoundedGroup = 32;
constexpr Index kTaskGroups = 512;

// Up to kLanes consecutive groups, a lane for each.
struct GroupLanes {
  Index first, count;
  Vec x[kRoundedGroup], low, high;  // the last two take in zero

  template <class Format>
  void read(const void* matrix) {
    const auto* values = static_cast<const typename Format::Stored*>(matrix) + first * kRoundedGroup;
    Vec least{}, most{};
    for (int i = 0; i < kRoundedGroup; i += kLanes) {
      Vec square[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; lane++) {
        square[lane] = Format::widen(values + std::min<Index>(lane, count - 1) * kRoundedGroup + i);
      }
      interleave(square);
      UNROLL for (int k = 0; k < kLanes; k++) {
        x[i + k] = square[k], least = smaller(square[k], least), most = larger(square[k], most);
      }
    }
    low = least, high = most;
  }
};

// Gives `round` all of a matrix's groups.
template <class Round>
auto rounding_task(const Argument& values, Index groups, Round round) {
  const Type type = values.type;
  require(type == Type::F32 || type == Type::F16 || type == Type::Bf16, "only floats can be rounded");
  require(Arguments::elements(values) == groups * kRoundedGroup, "the groups are misshapen");
  auto read = type == Type::F32   ? &GroupLanes::read<F32>
              : type == Type::F16 ? &GroupLanes::read<F16>
                                  : &GroupLanes::read<Bf16>;
  return [=, matrix = reinterpret_cast<const void*>(values.value)](Index task, int) {
    const Index end = std::min((task + 1) * kTaskGroups, groups);
    GroupLanes lanes;
    for (lanes.first = task * kTaskGroups; lanes.first < end; lanes.first += kLanes) {
      lanes.count = std::min<Index>(kLanes, end - lanes.first);
      (lanes.*read)(matrix);
      round(lanes);
    }
  };
}

// Finds which of `Grid::kSteps` leaves the least squared error, and returns its scale. A NaN among `x` makes it one.
template <class Grid, class Make>
INLINE Vec fit_grid(const Vec (&x)[kRoundedGroup], Vec& steps, Make make) {
  constexpr int kAtOnce = kRegisters / 8;  // so that their sums do not wait on one another
  Vec best_gain = splat(-1), best_scale{};
  for (int first = 0; first < int(std::size(Grid::kSteps)); first += kAtOnce) {
    Grid grids[kAtOnce];
    Vec along[kAtOnce], length[kAtOnce];
    UNROLL for (int g = 0; g < kAtOnce; g++) {
      grids[g] = make(splat(Grid::kSteps[first + g])), along[g] = Vec{}, length[g] = splat(1e-30f);
    }
    for (Vec value : x) {
      UNROLL for (int g = 0; g < kAtOnce; g++) {
        Vec level = grids[g].level(value);
        along[g] = fused(level, value, along[g]), length[g] = fused(level, level, length[g]);
      }
    }
    UNROLL for (int g = 0; g < kAtOnce; g++) {
      Vec scale = along[g] / length[g];
      Ints worse = scale * along[g] <= best_gain;
      steps = worse ? steps : grids[g].steps;
      best_scale = worse ? best_scale : scale, best_gain = worse ? best_gain : scale * along[g];
    }
  }
  return best_scale;
}

// Even levels, one of which is zero. It takes weights that are divided by their range.
struct ZeroPointGrid {
  static constexpr float kSteps[] = {15.0f, 14.6f, 14.8f, 15.2f, 15.4f, 15.6f, 15.9f, 16.3f};
  Vec steps, zero;  // steps in the group's range, and the code of zero
  INLINE Vec level(Vec x) const { return smaller(larger(nearest_whole(x * steps), -zero), 15.0f - zero); }
};

inline void round_groups(GroupLanes& lanes, uint8_t* codes, float* scales, uint8_t* zeros) {
  auto& [first, count, x, low, high] = lanes;
  const Vec range = larger(high - low, splat(0x1p-100f)), inverse = 1.0f / range;
  const Vec middle = (low + high) * inverse * 0.5f;
  UNROLL for (Vec& value : x) value *= inverse;
  auto make = [&](Vec steps) {
    return ZeroPointGrid{steps, smaller(larger(nearest_whole(7.5f - middle * steps), Vec{}), splat(15))};
  };
  Vec steps{};
  store_up_to(scales + first, fit_grid<ZeroPointGrid>(x, steps, make) * range, count);
  const ZeroPointGrid grid = make(steps);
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
  const Argument& values = in.contiguous();
  Array<uint8_t> codes = in.array<uint8_t>();
  Array<float> scales = in.array<float>();
  Array<uint8_t> zeros = in.array<uint8_t>();
  const Index groups = scales.size;
  require(2 * codes.size == groups * kRoundedGroup && zeros.size == groups, "the groups are misshapen");
  auto body = rounding_task(values, groups,
                            [&](GroupLanes& lanes) { round_groups(lanes, codes.data, scales.data, zeros.data); });
  co_yield Tasks(ceil_div(groups, kTaskGroups), body);
}

// The grids of blocks take weights that are divided by their peak, sign and all. `steps` is where the peak lands.

// IQ4_NL. Its levels are closest near zero, where most weights are, and above all those that meet huge activations.
struct TableGrid {
  static constexpr float kSteps[] = {-127, -120, -134, -113, -141, 113, 120, 106};
  static constexpr int kBytes = 18;
  Vec steps;

  // This curve passes within 0.1 of a code of each midpoint between two levels.
  INLINE Words code(Vec x) const {
    const Vec place = smaller(larger(x * steps, splat(-127)), splat(113));
    const Vec slope = fused(magnitude(place), splat(-0.00023007f), splat(0.089725f));
    return Words(fused(place, slope, splat(7.88f)) + 0x1p23f) & 15;
  }

  INLINE Vec level(Vec x) const {
    static constexpr LevelTable kSigned = [] {
      LevelTable table = kIq4Table;
      for (uint8_t& level : table) level -= kByteZero;
      return table;
    }();
    return __builtin_convertvector(look_up(kSigned.data(), Ints(code(x))) << 24 >> 24, Vec);
  }
};

// Q5_0.
struct FiveBitGrid {
  static constexpr float kSteps[] = {-16.0f, -15.7f, -15.85f, -16.15f, -16.3f, -16.45f, -16.65f, -16.9f};
  static constexpr int kBytes = 22;
  Vec steps;
  INLINE Vec level(Vec x) const { return smaller(larger(nearest_whole(x * steps), splat(-16)), splat(15)); }
  INLINE Words code(Vec x) const { return Words(__builtin_convertvector(level(x), Ints) + 16); }
};

// A block is a float16 scale, any fifth bits, and 16 bytes that have codes 0 to 15 below and 16 to 31 above.
template <class Grid>
void round_blocks(GroupLanes& lanes, uint8_t* blocks) {
  constexpr float kLargestHalf = 65504;
  constexpr uint16_t kHalfNan = 0x7e00;
  auto& [first, count, x, low, high] = lanes;
  const Vec peak = -low > high ? smaller(low, splat(-0x1p-100f)) : larger(high, splat(0x1p-100f)),
            inverse = 1.0f / peak;
  UNROLL for (Vec& value : x) value *= inverse;
  Vec steps{};
  const Vec scale = fit_grid<Grid>(x, steps, [](Vec each) { return Grid{each}; }) * peak;
  Shorts halves;
  for (int lane = 0; lane < kLanes; lane++) {
    halves[lane] = __builtin_fabsf(scale[lane]) <= kLargestHalf ? narrow<5, 10>(scale[lane]) : kHalfNan;
  }
  const Vec stored = from_half(halves);
  const Grid grid{magnitude(stored) > 0.0f ? peak / stored : Vec{}};  // the codes suit the scale as it is stored
  Words nibbles[4] = {}, fifths{};
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int i = 0; i < 16; i++) {
      const Words code = grid.code(x[16 * half + i]);
      nibbles[i / 4] |= (code & 15) << (i % 4 * 8 + 4 * half), fifths |= code >> 4 << (16 * half + i);
    }
  }
  interleave(nibbles);
  for (Index lane = 0; lane < count; lane++) {
    uint8_t* block = blocks + (first + lane) * Grid::kBytes;
    store<uint16_t>(block, halves[lane]);
    if (Grid::kBytes == FiveBitGrid::kBytes) store<uint32_t>(block + 2, fifths[lane]);
    std::memcpy(block + Grid::kBytes - 16, reinterpret_cast<const uint8_t*>(nibbles) + 16 * lane, 16);
  }
}

inline Op round_to_blocks(Context, Arguments in) {
  const Argument& values = in.contiguous();
  Array<uint8_t> blocks = in.array<uint8_t>();
  const auto type = BlockType(in.integer());
  require(type == BlockType::IQ4_NL || type == BlockType::Q5_0, "weights are rounded only to IQ4_NL and Q5_0");
  const bool table = type == BlockType::IQ4_NL;
  const Index bytes = table ? TableGrid::kBytes : FiveBitGrid::kBytes, groups = blocks.size / bytes;
  require(blocks.size == groups * bytes, "the blocks are misshapen");
  auto round = table ? round_blocks<TableGrid> : round_blocks<FiveBitGrid>;
  auto body = rounding_task(values, groups, [&](GroupLanes& lanes) { round(lanes, blocks.data); });
  co_yield Tasks(ceil_div(groups, kTaskGroups), body);
}
