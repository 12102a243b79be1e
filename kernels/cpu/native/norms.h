// The norms of `layouts.Norm`.
#pragma once
#include "op.h"

struct Norm {
  enum class Kind { None, Rms, Layer };

  static Norm read(Arguments& in, Index columns) {
    Norm norm{Kind(in.integer()), in.real(), in.array<float>(), in.array<float>()};
    require((!norm.weight.data || norm.weight.size == columns) && (!norm.bias.data || norm.bias.size == columns),
            "the rows do not fit the weight");
    return norm;
  }

  // Over `size` values, which have the weights from `first` on. `out` may be `x`.
  void apply(const float* x, float* out, Index size, Index first = 0) const {
    size % kSumLanes ? apply<false>(x, out, size, first) : apply<true>(x, out, size, first);
  }

  // `Whole` rows end at a vector's end, which spares every load and store a check.
  template <bool Whole>
  INLINE void apply(const float* x, float* out, Index size, Index first) const {
    const float *gains = weight.data, *shifts = bias.data;
    auto left = [=](Index i) { return Whole ? kLanes : size - i; };
    auto at = [=](Index i) { return load_up_to(x + i, left(i)); };
    float mean = kind == Kind::Layer ? sum_over(size, at) / float(size) : 0, scale = 1;
    if (kind != Kind::None) {
      float squares = sum_over(size, [&](Index i) {
        Vec value = at(i) - mean;
        if (!Whole) value = indices_from(i) < int32_t(size) ? value : Vec{};
        return value * value;
      });
      scale = 1.0f / __builtin_sqrtf(squares / float(size) + eps);
    }
    for (Index i = 0; i < size; i += kLanes) {
      Vec value = (at(i) - mean) * scale;
      if (gains) value *= load_up_to(gains + first + i, left(i));
      if (shifts) value += load_up_to(shifts + first + i, left(i));
      store_up_to(out + i, value, left(i));
    }
  }

  Kind kind;
  float eps;
  Array<float> weight, bias;
};

inline Op add_norm(Context, Arguments in) {
  Matrix x = in.matrix(), residual = in.matrix();
  Norm norm = Norm::read(in, x.columns);
  Matrix out = in.matrix();
  Index rows = in.live({x.tokens, residual.tokens, out.tokens}), size = x.columns;
  bool first = in.integer(), post = in.integer();
  require(residual.columns == size && out.columns == size, "the matrices differ in width");
  auto body = [&](Index row, int) {
    const float* from = x[row];
    float* sum = residual[row];
    for (Index i = 0, n = size; i < n; i += kLanes) {
      Vec value = load_up_to(from + i, n - i);
      store_up_to(sum + i, first ? value : load_up_to(sum + i, n - i) + value, n - i);
    }
    norm.apply(sum, out[row], size);
    if (post && out[row] != sum) std::copy_n(out[row], size, sum);
  };
  co_yield each_row(rows, size, body);
}

inline Op norm(Context, Arguments in) {
  Matrix x = in.matrix();
  Norm norm = Norm::read(in, x.columns);
  Matrix out = in.matrix();
  Index rows = in.live({x.tokens, out.tokens}), size = x.columns, group = in.integer_or(size);
  require(out.columns == size, "the matrices differ in width");
  require(group > 0 && size % group == 0, "the groups do not tile the row");
  auto body = [&](Index row, int) {
    for (Index first = 0; first < size; first += group) norm.apply(x[row] + first, out[row] + first, group, first);
  };
  co_yield each_row(rows, size, body);
}
