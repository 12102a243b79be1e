// An encoder's inputs, as `layouts.Runs` describes them, and the ops that turn each into one vector.
#pragma once
#include "op.h"

struct Runs {
  explicit Runs(Arguments& in) : starts(in.array<int32_t>()), count(in.live({starts.size - 1})) {
    require(starts[0] >= 0 && std::is_sorted(starts.data, starts.data + count + 1), "the runs are out of order");
  }

  Index length(Index run) const { return starts[run + 1] - starts[run]; }
  Index end() const { return starts[count]; }

  Array<int32_t> starts;
  Index count;
};

enum class Pooling { First, Last, Mean, Max, MeanSqrtLength, WeightedMean };

inline Op pool(Context, Arguments in) {
  Matrix x = in.matrix();
  Runs runs(in);
  Pooling pooling = Pooling(in.integer());
  Matrix out = in.matrix();
  Array<int32_t> skips = in.array<int32_t>();
  require(pooling >= Pooling::First && pooling <= Pooling::WeightedMean, "there is no such pooling");
  require(x.columns == out.columns, "the matrices differ in width");
  require(runs.end() <= x.tokens && runs.count <= out.tokens, "more live rows than a tensor has");
  require(!skips.data || skips.size >= runs.count, "each run needs its count of skipped rows");
  for (Index run = 0; skips.data && run < runs.count; run++) require(skips[run] >= 0, "a skip is negative");
  auto body = [&](Index run, int) {
    const Index size = x.columns, start = runs.starts[run], skipped = skips.data ? skips[run] : 0;
    Index first = start + skipped, end = runs.starts[run + 1], mass = 0;
    float* total = out[run];
    std::fill_n(total, size, first < end && pooling == Pooling::Max ? -kInfinity : 0);
    if (first >= end) return;
    if (pooling == Pooling::First) end = first + 1;
    if (pooling == Pooling::Last) first = end - 1;
    for (Index row = first; row < end; row++) {
      const Index weight = pooling == Pooling::WeightedMean ? row - start + 1 : 1;
      mass += weight;
      for (Index i = 0; i < size; i += kLanes) {
        Vec value = load_up_to(x[row] + i, size - i), old = load_up_to(total + i, size - i);
        Vec most = value == value ? larger(value, old) : value;
        store_up_to(total + i, pooling == Pooling::Max ? most : fused(value, splat(weight), old), size - i);
      }
    }
    if (pooling == Pooling::Max) return;
    const float divisor = pooling == Pooling::MeanSqrtLength ? __builtin_sqrtf(mass) : float(mass);
    for (Index i = 0; i < size; i += kLanes)
      store_up_to(total + i, load_up_to(total + i, size - i) / divisor, size - i);
  };
  co_yield Tasks(runs.count, body);
}

inline Op normalize(Context, Arguments in) {
  constexpr float kLeastLength = 1e-12f;
  Matrix x = in.matrix();
  Index rows = in.live({x.tokens}), size = x.columns;
  auto body = [&](Index row, int) {
    auto at = [&](Index i) { return load_up_to(x[row] + i, size - i); };
    const float length = __builtin_sqrtf(sum_over(size, [&](Index i) { return at(i) * at(i); }));
    for (Index i = 0; i < size; i += kLanes) store_up_to(x[row] + i, at(i) / std::max(length, kLeastLength), size - i);
  };
  co_yield each_row(rows, size, body);
}
