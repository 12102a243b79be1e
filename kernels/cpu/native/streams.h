// The ops on several residual streams, which lie end to end in a row.
#pragma once
#include "activations.h"
#include "norms.h"

inline Index count_streams(Index columns, Index width) {
  require(width > 0 && columns % width == 0, "the streams do not tile the row");
  return columns / width;
}

inline Op add_to_streams(Context, Arguments in) {
  Matrix x = in.matrix();
  const bool gated = !in.skip_none();
  Matrix gates = gated ? in.matrix() : x, streams = in.matrix();
  Norm norm = Norm::read(in, streams.columns);
  Matrix out = in.matrix();
  const Index rows = in.live({x.tokens, gates.tokens, streams.tokens, out.tokens});
  const Index width = x.columns, count = count_streams(streams.columns, width);
  require(out.columns == streams.columns && (!gated || gates.columns == count), "the matrices do not fit the streams");
  auto body = [&](Index row, int) {
    const float* from = x[row];
    for (Index stream = 0; stream < count; stream++) {
      float* sum = streams[row] + stream * width;
      if (gated) {
        const Vec gate = times_sigmoid(splat(2.0f), splat(gates[row][stream]));
        for (Index i = 0, n = width; i < n; i += kLanes) {
          store_up_to(sum + i, fused(load_up_to(from + i, n - i), gate, load_up_to(sum + i, n - i)), n - i);
        }
      } else {
        std::copy_n(from, width, sum);
      }
      norm.apply(sum, out[row] + stream * width, width, stream * width);
    }
  };
  co_yield each_row(rows, streams.columns, body);
}

inline Op blend_streams(Context, Arguments in) {
  Matrix x = in.matrix(), gates = in.matrix(), out = in.matrix();
  const Index rows = in.live({x.tokens, gates.tokens, out.tokens});
  const Index width = out.columns, count = count_streams(x.columns, width);
  require(gates.columns == x.columns, "the matrices differ in width");
  auto body = [&](Index row, int) {
    const float *values = x[row], *weights = gates[row];
    float* to = out[row];
    for (Index i = 0, n = width; i < n; i += kLanes) {
      Vec sum{};
      for (Index at = i, end = count * n; at < end; at += n) {
        sum += times_sigmoid(load_up_to(values + at, n - i), load_up_to(weights + at, n - i));
      }
      store_up_to(to + i, sum, n - i);
    }
  };
  co_yield each_row(rows, x.columns, body);
}

inline Op offer_to_streams(Context, Arguments in) {
  Matrix queries = in.matrix(), keys = in.matrix(), value = in.matrix(), out = in.matrix();
  const Index rows = in.live({queries.tokens, keys.tokens, value.tokens, out.tokens});
  const Index width = value.columns, count = count_streams(out.columns, width);
  require(queries.columns == out.columns && keys.columns == out.columns, "the matrices differ in width");
  auto body = [&](Index row, int) {
    for (Index first = 0; first < count * width; first += width) {
      auto at = [&](const float* from, Index i) { return i < width ? load_up_to(from + i, width - i) : Vec{}; };
      float score = sum_over(width, [&](Index i) { return at(queries[row] + first, i) * at(keys[row] + first, i); });
      score /= __builtin_sqrtf(float(width));
      const float root = __builtin_sqrtf(std::max(__builtin_fabsf(score), 1e-6f));
      const Vec gate = sigmoid(splat(score > 0 ? root : score < 0 ? -root : score));
      for (Index i = 0; i < width; i += kLanes) store_up_to(out[row] + first + i, at(value[row], i) * gate, width - i);
    }
  };
  co_yield each_row(rows, out.columns, body);
}
