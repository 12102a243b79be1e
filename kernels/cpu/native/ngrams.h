// The ops that embed n-grams. Their table is usually mapped from a file, so reading a row may wait for the disk.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include "batch.h"
#include "formats.h"

inline Op recent_tokens(Context, Arguments in) {
  Batch batch(in);
  Array<int32_t> cache = in.array<int32_t>();
  const int32_t boundary = in.integer();
  Matrix out = in.matrix<int32_t>();
  batch.check(cache.size / kBlockTokens);
  require(out.tokens >= batch.num_tokens && out.columns > 0, "more live rows than a tensor has");
  for (Index t = 0; t < batch.num_tokens; t++) {
    cache[batch.slot(t)] = out[t][0] = batch.token_ids[t];
    for (Index back = 1; back < out.columns; back++) {
      const bool ended = back > batch.positions[t] || (back > 1 && out[t][back - 1] == boundary);
      out[t][back] = ended ? boundary : cache[batch.slot(batch.sequences[t], batch.positions[t] - back)];
    }
  }
  co_return;
}

class NgramTable {
 public:
  explicit NgramTable(Arguments& in)
      : data_(in.contiguous()),
        scale_(in.array<float>()),
        parts_(in.array<int64_t>()),
        multipliers_(in.array<int64_t>()),
        heads_(in.array<int64_t>()) {
    require(type() == Type::F32 || type() == Type::F16 || type() == Type::Bf16 || type() == Type::E4m3,
            "a table cannot have this type");
    require(scale_.size == 1 && parts_.size >= 2 && parts_[0] == 0, "the table's rows have no start");
    require(longest() > 1 && heads() > 0 && heads() % (longest() - 1) == 0, "the heads do not fit the n-grams");
    for (Index head = 0; head < heads(); head++) {
      for (Index field : {0, 1}) require_index(heads_[2 * head + field] - !field, kMostRows, "a head is out of range");
    }
    for (Index i = 0; i < parts_.size; i++)
      require_index(parts_[i], i % 2 ? bytes() : kMostRows, "a part is out of range");
  }

  Type type() const { return data_.type; }
  Index longest() const { return multipliers_.size; }
  Index heads() const { return heads_.size / 2; }
  Index value_bytes() const { return type() == Type::F32 ? 4 : type() == Type::E4m3 ? 1 : 2; }

  // Each head's row.
  void find(const int32_t* tokens, Index row_bytes, const uint8_t** rows) const {
    uint64_t hash = uint64_t(tokens[0]) * multipliers_[0];
    for (Index back = 1, head = 0; back < longest(); back++) {
      hash ^= uint64_t(tokens[back]) * multipliers_[back];
      for (; head < heads() / (longest() - 1) * back; head++) {
        const Index size = heads_[2 * head], rest = Index(hash) % size;
        const Index row = (rest < 0 ? rest + size : rest) + heads_[2 * head + 1];
        Index part = 0;
        for (Index step = std::bit_floor(uint64_t(parts_.size / 2)); step; step /= 2) {
          if (part + step < parts_.size / 2 && parts_[2 * (part + step)] <= row) part += step;
        }
        const Index place = parts_[2 * part + 1] + (row - parts_[2 * part]) * row_bytes;
        require(place + row_bytes <= bytes(), "a row is beyond the table");
        rows[head] = reinterpret_cast<const uint8_t*>(data_.value) + place;
      }
    }
  }

  void widen(const uint8_t* row, float* out, Index count) const {
    if (type() == Type::F32) return widen<F32>(row, out, count);
    if (type() == Type::F16) return widen<F16>(row, out, count);
    type() == Type::Bf16 ? widen<Bf16>(row, out, count) : widen<E4m3>(row, out, count);
  }

 private:
  static constexpr Index kMostRows = Index(1) << 40;

  Index bytes() const { return Arguments::elements(data_) * value_bytes(); }

  // A file may hold a row at any alignment.
  template <class Format>
  void widen(const uint8_t* row, float* out, Index count) const {
    constexpr Index kWidth = sizeof(typename Format::Stored);
    const float scale = scale_[0];
    for (Index i = 0; i < count; i += kLanes) {
      typename Format::Stored stored[kLanes] = {};
      const uint8_t* from = row + i * kWidth;
      count - i >= kLanes ? std::memcpy(stored, from, sizeof stored) : std::memcpy(stored, from, (count - i) * kWidth);
      store_up_to(out + i, Format::widen(stored) * Format::kUnit * scale, count - i);
    }
  }

  const Argument& data_;
  Array<float> scale_;
  Array<int64_t> parts_, multipliers_, heads_;
};

// Has the system start to read a row from its file, without waiting for it.
inline void request_pages(const uint8_t* row, Index bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(row), before = start % getpagesize();
  madvise(reinterpret_cast<void*>(start - before), before + bytes, MADV_WILLNEED);
}

inline Op embed_ngrams(Context context, Arguments in) {
  using Clock = std::chrono::steady_clock;
  constexpr Index kTaskRows = 256, kAhead = 4;
  constexpr std::chrono::microseconds kDiskWait(30);
  Matrix tokens = in.matrix<int32_t>();
  const NgramTable table(in);
  Matrix out = in.matrix();
  const Index live = in.live({tokens.tokens, out.tokens}), heads = table.heads(), count = live * heads;
  require(tokens.columns == table.longest() && out.columns % heads == 0, "the matrices do not fit the table");
  const Index width = out.columns / heads, row_bytes = width * table.value_bytes();
  const uint8_t** rows = context.take<const uint8_t*>(count);
  for (Index t = 0; t < live; t++) table.find(tokens[t], row_bytes, rows + t * heads);
  // Once a row has come from the disk, the task's others are asked for together. For rows in memory that would only
  // cost.
  auto body = [&](Index task, int) {
    const Index end = std::min((task + 1) * kTaskRows, count);
    bool requested = false;
    Clock::time_point last = Clock::now();
    for (Index i = task * kTaskRows; i < end; i++) {
      for (Index at = 0; i + kAhead < end && at < row_bytes; at += 64) __builtin_prefetch(rows[i + kAhead] + at);
      table.widen(rows[i], out[i / heads] + i % heads * width, width);
      if (requested) continue;
      const Clock::time_point before = std::exchange(last, Clock::now());
      requested = last - before > kDiskWait;
      for (Index later = i + 1; requested && later < end; later++) request_pages(rows[later], row_bytes);
    }
  };
  co_yield Tasks(ceil_div(count, kTaskRows), body);
}
