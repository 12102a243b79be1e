// Rotary position embeddings, on one axis or on several.
#pragma once
#include "op.h"

constexpr int kMaxHeadDim = 512;

// A table of cosines and sines, and what picks a token's: its position, and the shifts of `layouts.Axes`.
class Angles {
 public:
  // Reads the axes. Absent positions are zeros.
  Angles(Arguments& in, Matrix<float> table, Array<int32_t> positions, Index tokens)
      : table_(table),
        positions_(positions),
        shifts_(in.skip_none() ? Matrix<int32_t>{} : in.matrix<int32_t>()),
        of_pairs_(in.array<int32_t>()) {
    require(table.columns % 2 == 0 && table.columns <= kMaxHeadDim, "the rotary table does not fit a head");
    require(of_pairs_.size == (shifts_.data ? table.columns / 2 : 0), "each pair needs an axis");
    require(!shifts_.data || shifts_.tokens >= tokens, "more live rows than a tensor has");
    for (Index i = 0; i < of_pairs_.size; i++) require_index(of_pairs_[i], shifts_.columns, "there is no such axis");
    for (Index token = 0; table.data && token < tokens; token++) check(position(token), shifts(token));
  }

  Index num_axes() const { return shifts_.columns; }
  const int32_t* shifts(Index token) const { return shifts_[token]; }

  void check(Index position, const int32_t* shifts) const {
    for (Index axis = 0; axis < std::max<Index>(num_axes(), 1); axis++) {
      require_index(position + (num_axes() ? shifts[axis] : 0), table_.tokens, "a position is beyond the rotary table");
    }
  }

  const float* of(Index token, float (&room)[kMaxHeadDim]) const { return at(position(token), shifts(token), room); }

  // A row of the table, or one that is put together in `room`.
  const float* at(Index position, const int32_t* shifts, float (&room)[kMaxHeadDim]) const {
    if (!of_pairs_.size) return table_[position + (num_axes() ? shifts[0] : 0)];
    for (Index i = 0, half = of_pairs_.size; i < half; i++) {
      const float* row = table_[position + shifts[of_pairs_[i]]];
      room[i] = row[i], room[half + i] = row[half + i];
    }
    return room;
  }

 private:
  Index position(Index token) const { return positions_.data ? positions_[token] : 0; }

  Matrix<float> table_;
  Array<int32_t> positions_;
  Matrix<int32_t> shifts_;
  Array<int32_t> of_pairs_;
};

// Turns `pairs` pairs, whose halves lie one after the other.
inline void rotate(float* x, const float* cosines, const float* sines, Index pairs) {
  for (Index i = 0; i < pairs; i += kLanes) {
    Vec a = load_up_to(x + i, pairs - i), b = load_up_to(x + pairs + i, pairs - i);
    Vec cos = load_up_to(cosines + i, pairs - i), sin = load_up_to(sines + i, pairs - i);
    store_up_to(x + i, a * cos - b * sin, pairs - i);
    store_up_to(x + pairs + i, b * cos + a * sin, pairs - i);
  }
}

inline void rotate_interleaved(float* x, const float* cosines, const float* sines, Index pairs) {
  for (Index i = 0; i < pairs; i++) {
    float a = x[2 * i], b = x[2 * i + 1], cos = cosines[i], sin = sines[i];
    x[2 * i] = a * cos - b * sin, x[2 * i + 1] = b * cos + a * sin;
  }
}

inline Op rope(Context, Arguments in) {
  Matrix x = in.matrix();
  Index dim = in.integer();
  Matrix rotary = in.matrix();
  Array<int32_t> positions = in.array<int32_t>();
  Index rows = in.live({x.tokens, positions.data ? positions.size : x.tokens});
  auto turn = in.integer() ? rotate_interleaved : rotate;
  const Angles angles(in, rotary, positions, rows);
  const Index parts = in.integer(), half = rotary.columns / 2;
  require(dim > 0 && x.columns % dim == 0 && rotary.columns <= dim, "the matrices do not fit the heads");
  require(parts > 0 && half % parts == 0, "the parts do not divide the pairs");
  auto body = [&, pairs = half / parts](Index row, int) {
    float room[kMaxHeadDim];
    const float* own = angles.of(row, room);
    for (float* head = x[row]; head < x[row] + x.columns; head += dim) {
      for (Index i = 0; i < half; i += pairs) turn(head + 2 * i, own + i, own + half + i, pairs);
    }
  };
  co_yield each_row(rows, x.columns, body);
}
