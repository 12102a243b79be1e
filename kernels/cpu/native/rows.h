// The ops that work on one row of activations at a time.
#pragma once
#include "op.h"

inline void rms_norm(const float* x, const float* weight, float eps, float* out, Index size) {
  float squares = sum_over(size, [&](Index i) {
    Vec value = load_up_to(x + i, size - i);
    return value * value;
  });
  float scale = 1.0f / __builtin_sqrtf(squares / float(size) + eps);
  for (Index i = 0; i < size; i += kLanes) {
    store_up_to(out + i, load_up_to(x + i, size - i) * scale * load_up_to(weight + i, size - i), size - i);
  }
}

inline Op add_rms_norm(Context, Arguments in) {
  Matrix x = in.matrix(), residual = in.matrix();
  Array<float> weight = in.array<float>();
  float eps = in.real();
  Matrix out = in.matrix();
  Index rows = in.live({x.tokens, residual.tokens, out.tokens}), size = weight.size;
  bool first = in.integer();
  require(x.columns == size && residual.columns == size && out.columns == size, "the rows do not fit the weight");
  auto body = [&](Index row, int) {
    const float* from = x[row];
    float* sum = residual[row];
    for (Index i = 0, n = size; i < n; i += kLanes) {
      Vec value = load_up_to(from + i, n - i);
      store_up_to(sum + i, first ? value : load_up_to(sum + i, n - i) + value, n - i);
    }
    rms_norm(sum, weight.data, eps, out[row], size);
  };
  co_yield each_row(rows, size, body);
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

inline Op route(Context, Arguments in) {
  Matrix logits = in.matrix();
  bool normalize = in.integer();
  Matrix ids = in.matrix<int32_t>();
  Matrix shares = in.matrix();
  Index rows = in.live({logits.tokens, ids.tokens, shares.tokens}), experts = logits.columns, k = ids.columns;
  require(shares.columns == k && k > 0 && k <= experts, "the outputs do not fit the number of experts");
  auto body = [&](Index row, int) {
    const float* scores = logits[row];
    int32_t* chosen = ids[row];
    for (Index j = 0; j < k; j++) {
      Index best = -1;
      for (Index e = 0; e < experts; e++) {
        if ((best < 0 || scores[e] > scores[best]) && std::find(chosen, chosen + j, e) == chosen + j) best = e;
      }
      chosen[j] = best;
    }
    float top = scores[chosen[0]], total = 0;
    for (Index j = 0; j < k; j++) total += shares[row][j] = exponential(splat(scores[chosen[j]] - top))[0];
    if (!normalize) {
      total = sum_over(experts, [&](Index i) {
        return indices_from(i) < int32_t(experts) ? exponential(load_up_to(scores + i, experts - i) - top) : Vec{};
      });
    }
    for (Index j = 0; j < k; j++) shares[row][j] /= total;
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
