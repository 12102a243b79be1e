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
  require(x.columns == y.columns || y.columns == 1, "the matrices differ in width");
  auto body = updater(x, [=](Vec value, Index row, Index i) {
    Vec factor = y.columns == 1 ? splat(*y[row]) : load_up_to(y[row] + i, y.columns - i);
    return is_gate ? times_sigmoid(value, factor) : value * factor;
  });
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

inline Op route(Context context, Arguments in) {
  Matrix logits = in.matrix();
  bool normalize = in.integer();
  Matrix ids = in.matrix<int32_t>();
  Matrix shares = in.matrix();
  Index rows = in.live({logits.tokens, ids.tokens, shares.tokens}), experts = logits.columns, k = ids.columns;
  Array<float> bias = in.array<float>(), scales = in.array<float>();
  require(shares.columns == k && k > 0 && k <= experts, "the outputs do not fit the number of experts");
  require((!bias.data || bias.size == experts) && (!scales.data || scales.size == experts),
          "the bias and the scales need a value for each expert");
  float* biased = bias.data ? context.take<float>(rows * experts) : nullptr;
  auto body = [&](Index row, int) {
    const float *scores = logits[row], *ranks = biased ? biased + row * experts : scores;
    for (Index i = 0; biased && i < experts; i += kLanes) {
      Vec rank = sigmoid(load_up_to(scores + i, experts - i)) + load_up_to(&bias[i], experts - i);
      store_up_to(biased + row * experts + i, rank, experts - i);
    }
    int32_t* chosen = ids[row];
    for (Index j = 0; j < k; j++) {
      Index best = -1;
      for (Index e = 0; e < experts; e++) {
        if ((best < 0 || ranks[e] > ranks[best]) && std::find(chosen, chosen + j, e) == chosen + j) best = e;
      }
      chosen[j] = best;
    }
    float top = scores[chosen[0]], total = 0;
    auto weigh = [&](Vec score) { return biased ? sigmoid(score) : exponential(score - top); };
    for (Index j = 0; j < k; j++) total += shares[row][j] = weigh(splat(scores[chosen[j]]))[0];
    if (!normalize) {
      total = biased ? 1 : sum_over(experts, [&](Index i) {
        return indices_from(i) < int32_t(experts) ? weigh(load_up_to(scores + i, experts - i)) : Vec{};
      });
    }
    for (Index j = 0; j < k; j++) shares[row][j] = shares[row][j] / total * (scales.data ? scales[chosen[j]] : 1);
  };
  co_yield each_row(rows, experts * k, body);
}

inline Op combine_experts(Context, Arguments in) {
  Matrix x = in.matrix(), shares = in.matrix(), out = in.matrix();
  Index rows = in.live({x.tokens, shares.tokens, out.tokens}), k = shares.columns, size = out.columns;
  require(x.per_token == k && x.columns == size, "the matrices do not fit the shares");
  auto body = [&](Index row, int) {
    for (Index i = 0; i < size; i += kLanes) {
      Vec sum{};
      for (Index j = 0; j < k; j++) sum = fused(load_up_to(x[row * k + j] + i, size - i), splat(shares[row][j]), sum);
      store_up_to(out[row] + i, sum, size - i);
    }
  };
  co_yield each_row(rows, k * size, body);
}
