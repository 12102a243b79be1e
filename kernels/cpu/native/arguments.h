// The C ABI's one argument type, and checked views of it. `calls.py` writes what this reads.
#pragma once
#include <stdexcept>
#include <type_traits>

#include "vectors.h"

enum class Type : int64_t { None, Integer, Real, F32, F16, Bf16, E4m3, E5m2, I8, I32, U8, I16, I64 };

struct Argument {
  Type type;
  int64_t value;  // an address, an integer, or a double's bits
  int64_t dims, size[4], stride[4];
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) [[unlikely]]
    throw std::invalid_argument(otherwise);
}

inline void require_index(Index index, Index size, const char* otherwise) {
  require(index >= 0 && index < size, otherwise);
}

// A contiguous tensor of any shape. `data` is null for an absent one.
template <class T>
struct Array {
  T* data = nullptr;
  Index size = 0;
  T& operator[](Index i) const { return data[i]; }
};

// A [tokens, columns] or [tokens, k, columns] tensor, as evenly spaced rows.
template <class T>
struct Matrix {
  T* data;
  Index tokens, per_token, columns, stride;
  T* operator[](Index row) const { return data + row * stride; }
};

// Reads one call's arguments in order.
class Arguments {
 public:
  Arguments(const Argument* first, Index count) : next_(first), end_(first + count) {}

  bool empty() const { return next_ == end_; }
  Arguments split(Index count) {
    require(count >= 0 && count <= end_ - next_, "too few arguments");
    next_ += count;
    return {next_ - count, count};
  }

  Index integer() { return take(Type::Integer).value; }
  Index integer_or(Index absent) { return skip_none() ? absent : integer(); }
  float real() { return float(std::bit_cast<double>(take(Type::Real).value)); }
  float real_or(float absent) { return skip_none() ? absent : real(); }
  bool skip_none() { return !empty() && next_->type == Type::None && (any(), true); }

  const Argument& any() { return *split(1).next_; }

  const Argument& contiguous() {
    const Argument& tensor = any();
    for (Index dim = tensor.dims - 1, step = 1; dim >= 0; step *= tensor.size[dim--]) {
      require(tensor.size[dim] <= 1 || tensor.stride[dim] == step || !elements(tensor), "a tensor is not contiguous");
    }
    return tensor;
  }

  template <class T>
  Array<T> array() {
    const Argument& tensor = contiguous();
    if (tensor.type == Type::None) return {};
    require(tensor.type == type_of<T>(), "a tensor has the wrong type");
    return {reinterpret_cast<T*>(tensor.value), elements(tensor)};
  }

  template <class T = float>
  Matrix<T> matrix() {
    const Argument& t = take(type_of<T>());
    require(t.dims == 2 || t.dims == 3, "a matrix needs two or three dimensions");
    Index last = t.dims - 1, per_token = t.dims == 3 ? t.size[1] : 1;
    require(t.size[last] <= 1 || t.stride[last] == 1, "a matrix's rows are not contiguous");
    require(per_token <= 1 || t.size[0] <= 1 || !t.size[2] || t.stride[0] == per_token * t.stride[1],
            "a matrix's rows are not evenly spaced");
    return {reinterpret_cast<T*>(t.value), t.size[0], per_token, t.size[last], t.stride[per_token > 1 ? 1 : 0]};
  }

  // Reads a count of live rows, which none of the given capacities may be below.
  Index live(std::initializer_list<Index> capacities) { return live(array<int32_t>(), capacities); }
  static Index live(Array<int32_t> count, std::initializer_list<Index> capacities) {
    require(count.size == 1, "a row count must have one element");
    require(count[0] >= 0 && count[0] <= std::min(capacities), "more live rows than a tensor has");
    return count[0];
  }

  static Index elements(const Argument& tensor) {
    Index count = 1;
    for (Index dim = 0; dim < tensor.dims; dim++) count *= tensor.size[dim];
    return count;
  }

 private:
  template <class T>
  static constexpr Type type_of() {
    if (std::is_same_v<T, int64_t>) return Type::I64;
    return std::is_same_v<T, float> ? Type::F32 : std::is_same_v<T, int32_t> ? Type::I32 : Type::U8;
  }

  const Argument& take(Type type) {
    const Argument& argument = any();
    require(argument.type == type, "an argument has the wrong type");
    return argument;
  }

  const Argument *next_, *end_;
};
