// The ops that work on one row of activations at a time.
#pragma once
#include "activations.h"
#include "op.h"

// Replaces each vector of x with `function(vector, row, first column)`.
template <class Function>
auto updater(Matrix<float> x, Function function) {
  return [=](Index row, int) {
    for (Index i = 0, size = x.columns; i < size; i += kLanes) {
      store_up_to(x[row] + i, function(load_up_to(x[row] + i, size - i), row, i), size - i);
    }
  };
}

inline Op add(Context, Arguments in) {
  Matrix x = in.matrix(), y = in.matrix();
  Index rows = in.live({x.tokens, y.tokens});
  float scale = in.real();
  require(x.columns == y.columns, "the matrices differ in width");
  auto body = updater(x, [=](Vec value, Index row, Index i) {
    return fused(value, splat(scale), load_up_to(y[row] + i, y.columns - i));
  });
  co_yield each_row(rows, x.columns, body);
}

inline Op multiply(Context, Arguments in) {
  Matrix x = in.matrix(), y = in.matrix();
  Index rows = in.live({x.tokens, y.tokens});
  bool is_gate = in.integer();
  require(x.columns == y.columns || (y.columns > 0 && x.columns % y.columns == 0), "the matrices differ in width");
  auto times = [=](Vec value, Vec factor) { return is_gate ? times_sigmoid(value, factor) : value * factor; };
  auto by_column =
      updater(x, [=](Vec value, Index row, Index i) { return times(value, load_up_to(y[row] + i, y.columns - i)); });
  auto body = [&](Index row, int thread) {
    if (x.columns == y.columns) return by_column(row, thread);
    for (Index run = 0, width = x.columns / y.columns; run < y.columns; run++) {
      const Matrix<float> part{x.data + run * width, x.tokens, x.per_token, width, x.stride};
      updater(part, [=](Vec value, Index, Index) { return times(value, splat(y[row][run])); })(row, thread);
    }
  };
  co_yield each_row(rows, x.columns, body);
}

inline Op rescale(Context, Arguments in) {
  Matrix x = in.matrix();
  float scale = in.real();
  Index rows = in.live({x.tokens});
  float cap = in.real_or(0);
  bool hard = in.integer();
  auto body = updater(x, [=](Vec value, Index, Index) {
    value *= scale;
    return !cap ? value : hard ? smaller(splat(cap), larger(splat(-cap), value)) : soft_cap(value, cap);
  });
  co_yield each_row(rows, x.columns, body);
}

inline Op clamp(Context, Arguments in) {
  Matrix x = in.matrix(), bounds = in.matrix(), out = in.matrix();
  Index rows = in.live({x.tokens, out.tokens}), size = x.columns;
  require(out.columns == size && bounds.columns == size && bounds.tokens == 2, "the matrices differ in width");
  auto body = updater(out, [=](Vec, Index row, Index i) {
    auto at = [=](const float* from) { return load_up_to(from + i, size - i); };
    return smaller(at(bounds[1]), larger(at(bounds[0]), at(x[row])));
  });
  co_yield each_row(rows, size, body);
}

inline Op activate(Context, Arguments in) {
  Matrix x = in.matrix();
  Activation activation = Activation(in.integer());
  Array<int32_t> live = in.array<int32_t>();
  const bool gated = !in.skip_none();
  Matrix up = gated ? in.matrix() : x;
  Index rows = in.live(live, {x.tokens, up.tokens});
  require(activation >= Activation::None && activation <= Activation::ClampedSwiGlu, "there is no such activation");
  require(gated == is_gated(activation) && up.columns == x.columns, "the matrices do not fit the activation");
  auto body = updater(x, [=](Vec value, Index row, Index i) {
    return activate(activation, value, load_up_to(up[row] + i, up.columns - i));
  });
  co_yield each_row(rows, x.columns, body);
}

inline Op take_rows(Context, Arguments in) {
  Matrix x = in.matrix();
  Array<int32_t> chosen = in.array<int32_t>();
  Matrix out = in.matrix();
  Index rows = in.live({chosen.size, out.tokens});
  require(x.columns == out.columns, "the matrices differ in width");
  for (Index row = 0; row < rows; row++) require_index(chosen[row], x.tokens, "a row index is out of range");
  auto body = [&](Index row, int) { std::copy_n(x[chosen[row]], x.columns, out[row]); };
  co_yield each_row(rows, x.columns, body);
}

inline Op put_rows(Context, Arguments in) {
  Matrix x = in.matrix();
  Array<int32_t> chosen = in.array<int32_t>();
  Matrix out = in.matrix();
  Index rows = in.live({chosen.size, x.tokens});
  require(x.columns == out.columns, "the matrices differ in width");
  for (Index row = 0; row < rows; row++) require_index(chosen[row], out.tokens, "a row index is out of range");
  auto body = [&](Index row, int) { std::copy_n(x[row], x.columns, out[chosen[row]]); };
  co_yield each_row(rows, x.columns, body);
}
