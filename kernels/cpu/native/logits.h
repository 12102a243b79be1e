// What the sampler does to one row of logits. `kernels/sampling.py` states the rules.
#pragma once
#include "vectors.h"

constexpr float kLogitLimit = 1e30f;

// The stateless random numbers of one (seed, counter), by token id.
class Noise {
 public:
  Noise(uint64_t seed, uint64_t counter) : key_(mix64(seed ^ mix64(counter + 1))) {}

  INLINE Vec uniform(Index first_id) const {
    Words bits = mix32(mix32(Words(indices_from(first_id)) ^ uint32_t(key_)) + uint32_t(key_ >> 32));
    return (__builtin_convertvector(Ints(bits >> 9), Vec) + 0.5f) * 0x1p-23f;
  }

 private:
  static uint64_t mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9, x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }
  static INLINE Words mix32(Words x) {
    x = (x ^ x >> 16) * 0x85EBCA6B, x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  uint64_t key_;
};

// A working copy of a row, padded to a multiple of kSumLanes. Padding and excluded tokens are minus infinity.
class Logits {
 public:
  static constexpr int kBuffers = 3;

  Logits(float* buffers, Index vocab)
      : vocab_(vocab), size_(round_up(vocab, kSumLanes)), x_(buffers), weights_(x_ + size_), keys_(weights_ + size_) {}

  float& operator[](Index id) { return x_[id]; }
  int32_t* spare() { return reinterpret_cast<int32_t*>(keys_); }

  // Replaces each vector with `change(vector, first id)`.
  template <class Change>
  INLINE void update(Change change) {
    float* x = x_;
    for (Index i = 0, size = size_; i < size; i += kLanes) store(x + i, change(load(x + i), i));
  }

  void read(const float* row) {
    update([&](Vec, Index i) { return bounded(load_up_to(row + i, vocab_ - i), i); });
  }

  void bound() {
    update([&](Vec x, Index i) { return bounded(x, i); });
  }

  void allow_only(const int32_t* mask) {
    update([&](Vec x, Index i) { return (mask[i / 32] >> indices_from(i % 32) & 1) != 0 ? x : splat(-kInfinity); });
  }

  void apply_temperature(float temperature) {
    float best = peak();
    update([&](Vec x, Index) { return (x - best) / temperature; });
  }

  void keep_top_k(Index k) {
    std::fill_n(weights_, size_, 1.0f);
    keep_best(float(k));
  }

  void keep_top_p(float p) { keep_best(p * weigh(peak())); }

  void keep_typical(float p) {
    float best = peak(), mass = weigh(best);
    // Surprise less entropy is the mean logit less the logit, so the normalizer drops out.
    float mean = sum_over(size_,
                          [&](Index i) {
                            return load(weights_ + i) > 0.0f ? load(weights_ + i) * (load(x_ + i) - best) : Vec{};
                          }) /
                 mass;
    keep_best(p * mass, [=](Vec x) { return -magnitude(x - best - mean); });
  }

  Index argmax() const { return argmax(x_); }

  Index draw(const Noise& noise) {
    for (Index i = 0; i < size_; i += kLanes) {
      const Vec x = load(x_ + i);
      store(keys_ + i, any(x > -kInfinity) ? x - logarithm(-logarithm(noise.uniform(i))) : x);
    }
    return argmax(keys_);
  }

  void log_softmax() {
    float best = peak();
    Vec log_mass = logarithm(splat(weigh(best)));
    update([&](Vec x, Index) { return x - best - log_mass; });
  }

  // Best first, ties to the lower id. Returns how many there are.
  Index top(Index n, int32_t* ids) const {
    Index count = 0;
    float floor = -kInfinity;
    for (Index first = 0; n > 0 && first < vocab_; first += kLanes) {
      if (!any(~(load(x_ + first) <= floor))) continue;
      for (Index id = first; id < std::min(first + kLanes, vocab_); id++) {
        if (x_[id] <= floor) continue;
        Index at = count < n ? count++ : n - 1;
        for (; at > 0 && x_[ids[at - 1]] < x_[id]; at--) ids[at] = ids[at - 1];
        ids[at] = id;
        if (count == n) floor = x_[ids[n - 1]];
      }
    }
    return count;
  }

 private:
  INLINE Vec bounded(Vec x, Index i) const {
    return indices_from(i) < int32_t(vocab_) ? clamped(x, kLogitLimit) : splat(-kInfinity);
  }

  float peak(const float* keys) const {
    return max_over(size_, [&](Index i) { return load(keys + i); });
  }
  float peak() const { return peak(x_); }

  Index argmax(const float* keys) const {
    float best = peak(keys);
    Vec negated = splat(-float(vocab_));
    float first = max_over(size_, [&](Index i) {
      return load(keys + i) == best ? -__builtin_convertvector(indices_from(i), Vec) : negated;
    });
    return Index(-first) % vocab_;  // id 0 where a mask allows nothing
  }

  float weigh(float best) {
    return sum_over(size_, [x = x_, weights = weights_, best](Index i) {
      Vec weight = exponential(load(x + i) - best);
      store(weights + i, weight);
      return weight;
    });
  }

  // Keeps the tokens whose betters, by `key_of(logit)`, weigh less than `limit`. No sort is needed: that weight only
  // falls as the key rises, so bisecting over the floats, as ordered integers, finds the lowest key that stays.
  template <class KeyOf>
  void keep_best(float limit, KeyOf key_of) {
    auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    auto as_float = [&](Index rank) { return std::bit_cast<float>(flip(int32_t(rank))); };
    auto rank_of = [&](float key) -> Index { return flip(std::bit_cast<int32_t>(key)); };
    float *keys = keys_, *weights = weights_;
    Index size = size_;
    const float best = max_over(size, [&, x = x_](Index i) {
      Vec key = key_of(load(x + i));
      store(keys + i, key);
      return key;
    });
    Index low = rank_of(-kInfinity), high = rank_of(best);
    // The cut is mostly a little below the best key, so the first looks go there, and drop what they rule out.
    for (float gap = kFirstGap; low < high; gap *= 2) {
      const Index middle = std::clamp(rank_of(best - gap), (low + high) >> 1, high - 1);
      const float key = as_float(middle);
      float above = sum_over(size, [&](Index i) { return load(keys + i) > key ? load(weights + i) : Vec{}; });
      above < limit ? high = middle : low = middle + 1;
      if (low > middle && gap <= kLastGap) size = drop_up_to(key, size);
    }
    update([&](Vec x, Index) { return key_of(x) >= as_float(low) ? x : splat(-kInfinity); });
  }

  void keep_best(float limit) {
    keep_best(limit, [](Vec x) { return x; });
  }

  // Closes up the keys and weights over each run of kSumLanes that has no higher key. The rest stay in their lanes and
  // their order, so a sum over them keeps its bits. Returns the new size.
  Index drop_up_to(float key, Index size) {
    float *keys = keys_, *weights = weights_;
    Index kept = 0;
    for (Index first = 0; first < size; first += kSumLanes) {
      const bool stays = max_over(kSumLanes, [&](Index i) { return load(keys + first + i); }) > key;
      UNROLL for (Index i = 0; i < kSumLanes; i += kLanes) {
        store(keys + kept + i, load(keys + first + i)), store(weights + kept + i, load(weights + first + i));
      }
      kept += stays * kSumLanes;
    }
    return kept;
  }

  static INLINE bool any(Ints holds) {
    UNROLL for (int half = kLanes / 2; half > 0; half /= 2) holds |= __builtin_shuffle(holds, indices_from(0) ^ half);
    return holds[0];
  }

  static constexpr float kFirstGap = 4, kLastGap = 64;

  Index vocab_, size_;
  float *x_, *weights_, *keys_;
};
