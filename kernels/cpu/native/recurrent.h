// The ops of a recurrent layer. Each goes through a sequence's tokens in order, one at a time, so the bits of a token
// do not depend on where its chunk began.
#pragma once
#include "activations.h"
#include "batch.h"

// A pool of states, and the entries of it that a step reads and writes.
class States {
 public:
  States(Arguments& in, const Batch& batch, Index size)
      : sources_(in.array<int32_t>()), targets_(in.array<int32_t>()), pool_(in.array<float>()), size_(size) {
    batch.check_runs();
    require(size > 0 && pool_.size % size == 0, "the states do not fit the layer");
    require(sources_.size >= batch.num_sequences && targets_.size >= batch.num_tokens,
            "the slots do not fit the batch");
    Index slots = pool_.size / size + 1;
    for (Index s = 0; s < batch.num_sequences; s++) require_index(sources_[s], slots, "a slot is out of range");
    for (Index t = 0; t < batch.num_tokens; t++) require_index(targets_[t], slots, "a slot is out of range");
  }

  // Both are null for slot 0.
  const float* before(Index sequence, Index offset) const { return at(sources_[sequence], offset); }
  float* after(Index token, Index offset) const { return at(targets_[token], offset); }

 private:
  float* at(Index slot, Index offset) const { return slot ? &pool_[(slot - 1) * size_ + offset] : nullptr; }

  Array<int32_t> sources_, targets_;
  Array<float> pool_;
  Index size_;
};

inline Op convolve(Context, Arguments in) {
  constexpr Index kMaxKept = 15, kStrip = 256;
  Matrix x = in.matrix(), weight = in.matrix();
  Batch batch(in);
  Arguments slots = in.split(3);
  Matrix out = in.matrix();
  const bool silu = in.integer();
  const Array<float> bias = in.array<float>();
  const Index dilation = in.integer(), taps = weight.tokens, channels = weight.columns;
  require(taps > 1 && dilation > 0 && dilation <= kMaxKept / (taps - 1), "the window must have 2 to 16 rows");
  const Index kept = (taps - 1) * dilation, strips = ceil_div(channels, kStrip);
  States history(slots, batch, kept * channels);
  require(x.columns == channels && out.columns == channels && (!bias.data || bias.size == channels),
          "the rows do not fit the weight");
  require(std::min(x.tokens, out.tokens) >= batch.num_tokens, "more live rows than a tensor has");
  auto body = [&](Index task, int) {
    const Index sequence = task / strips, column = task % strips * kStrip, width = std::min(kStrip, channels - column);
    const Index first = batch.query_starts[sequence];
    float earlier[kMaxKept][kStrip];  // a copy, since its slot may be the one that is written
    const float *source = history.before(sequence, column), *weights[kMaxKept + 1], *inputs[kMaxKept + 1];
    for (Index row = 0; row < kept; row++) {
      source ? std::copy_n(source + row * channels, width, earlier[row]) : std::fill_n(earlier[row], width, 0.0f);
    }
    auto input = [&](Index row) -> const float* {
      return row >= first ? x[row] + column : earlier[row - first + kept];
    };
    for (Index token = first; token < batch.query_starts[sequence + 1]; token++) {
      for (Index tap = 0; tap < taps; tap++) {
        inputs[tap] = input(token - kept + tap * dilation), weights[tap] = weight[tap] + column;
      }
      float* to = out[token] + column;
      for (Index i = 0; i < width; i += kLanes) {
        Vec sum = bias.data ? load_up_to(&bias[column + i], width - i) : Vec{};
        for (Index tap = 0, n = taps; tap < n; tap++) {
          sum = fused(load_up_to(inputs[tap] + i, width - i), load_up_to(weights[tap] + i, width - i), sum);
        }
        store_up_to(to + i, silu ? times_sigmoid(sum, sum) : sum, width - i);
      }
      if (float* target = history.after(token, column)) {
        for (Index row = 0; row < kept; row++)
          std::copy_n(input(token + 1 - kept + row), width, target + row * channels);
      }
    }
  };
  co_yield Tasks(batch.num_sequences * strips, body).shared_if(batch.num_tokens * channels > 4096);
}

struct DeltaHeads {
  static constexpr Index kMaxKeyDim = 256;

  explicit DeltaHeads(Arguments& in)
      : value(in.integer()),
        key(in.integer()),
        key_dim(in.integer()),
        value_dim(in.integer()),
        group(in.integer()),
        offset(in.integer()) {
    require(key_dim > 0 && key_dim <= kMaxKeyDim && value_dim > 0, "the key size must be at most 256");
    require(value > 0 && offset >= 0 && offset < group && ceil_div(value + offset, group) == key,
            "the value heads do not fit the key heads");
  }

  Index value, key, key_dim, value_dim, group, offset;
};

// The columns of a head's state are independent, so a task takes a strip of them that stays in the L1 cache. A strip
// is stored whole, as [key_dim][width].
class DeltaRule {
 public:
  DeltaRule(Context& context, Arguments& in)
      : qkv_(in.matrix()),
        gates_(in.matrix()),
        rates_(in.array<float>()),
        heads_(in),
        batch_(in),
        states_(in, batch_, heads_.value * heads_.key_dim * heads_.value_dim),
        out_(in.matrix()),
        strips_(ceil_div(heads_.value_dim, kStrip)) {
    require(out_.columns == heads_.value * heads_.value_dim && rates_.size == 2 * heads_.value &&
                qkv_.columns == 2 * heads_.key * heads_.key_dim + out_.columns && gates_.columns == rates_.size,
            "the matrices do not fit the heads");
    require(std::min({qkv_.tokens, gates_.tokens, out_.tokens}) >= batch_.num_tokens,
            "more live rows than a tensor has");
    factors_ = context.take<float>(batch_.num_tokens * 2 * (heads_.value + heads_.key));
  }

  Index num_tokens() const { return batch_.num_tokens; }
  Index num_tasks() const { return batch_.num_sequences * heads_.value * strips_; }

  // What all the strips of a head share.
  void prepare(Index token) const {
    const Index heads = heads_.value, dim = heads_.key_dim;
    for (Index h = 0; h < heads; h += kLanes) {
      auto of_heads = [&](const float* from) { return load_up_to(from + h, heads - h); };
      Vec step = of_heads(gates_[token] + heads) + of_heads(&rates_[heads]);
      Vec softplus = larger(step, Vec{}) + logarithm(1.0f + exponential(-magnitude(step)));
      Vec rate = exponential(of_heads(&rates_[0])) * softplus;
      // A smaller decay would make subnormals of the state, which are slow.
      store_up_to(decays(token) + h, rate > 40.0f ? Vec{} : exponential(-rate), heads - h);
      store_up_to(strengths(token) + h, times_sigmoid(splat(1.0f), of_heads(gates_[token])), heads - h);
    }
    for (Index h = 0; h < 2 * heads_.key; h++) {
      float squares = sum_over(dim, [&, head = qkv_[token] + h * dim](Index i) {
        Vec value = load_up_to(head + i, dim - i);
        return value * value;
      });
      scales(token)[h] = 1.0f / __builtin_sqrtf((squares + 1e-6f) * float(h < heads_.key ? dim : 1));
    }
  }

  void run(Index task) const {
    Index sequence = task / strips_ / heads_.value, head = task / strips_ % heads_.value;
    Index column = task % strips_ * kStrip, dim = heads_.value_dim;
    if (column + kStrip <= dim) return scan<kStripVecs>(sequence, head, column, kStrip);
    for (; column < dim; column += kLanes) scan<1>(sequence, head, column, std::min<Index>(kLanes, dim - column));
  }

 private:
  static constexpr int kStripVecs = 4, kStrip = kStripVecs * kLanes;

  float* decays(Index token) const { return factors_ + token * 2 * (heads_.value + heads_.key); }
  float* strengths(Index token) const { return decays(token) + heads_.value; }
  float* scales(Index token) const { return strengths(token) + heads_.value; }  // of the queries, then the keys

  // One pass over the state a token: it is updated, read by the query, and read by the next token's key.
  template <int Vecs>
  void scan(Index sequence, Index head, Index column, Index columns) const {
    const Index dim = heads_.key_dim, width = Vecs > 1 ? kStrip : columns, lanes = Vecs > 1 ? kLanes : columns;
    const Index query_head = (head + heads_.offset) / heads_.group, key_head = heads_.key + query_head;
    const Index place = head * heads_.value_dim + column, end = batch_.query_starts[sequence + 1];
    alignas(64) float unsaved[DeltaHeads::kMaxKeyDim * Vecs * kLanes];
    const float* from = states_.before(sequence, place * dim);
    if (!from) std::fill_n(unsaved, dim * width, 0.0f), from = unsaved;

    Index token = batch_.query_starts[sequence];
    const float* key = qkv_[token] + key_head * dim;
    Vec recalled[Vecs] = {};
    for (Index i = 0; i < dim; i++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        recalled[v] = fused(splat(key[i]), load_up_to(from + i * width + v * kLanes, lanes), recalled[v]);
      }
    }
    for (; token < end; token++) {
      const float *query = qkv_[token] + query_head * dim, *value = qkv_[token] + 2 * heads_.key * dim + place;
      const float *next_key = key + (token + 1 < end) * qkv_.stride, key_scale = scales(token)[key_head];
      const float decay = decays(token)[head], strength = strengths(token)[head] * key_scale;
      Vec change[Vecs], read[Vecs] = {};
      UNROLL for (int v = 0; v < Vecs; v++) {
        change[v] = (load_up_to(value + v * kLanes, lanes) - recalled[v] * (decay * key_scale)) * strength;
        recalled[v] = Vec{};
      }
      if (token + 2 < end) prefetch(query + qkv_.stride, dim), prefetch(next_key + qkv_.stride, dim);
      if (token + 1 < end) prefetch(value + qkv_.stride, width), prefetch(out_[token] + place, width);
      float* to = states_.after(token, place * dim) ?: unsaved;
      for (Index i = 0; i < dim; i++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
          Vec state = fused(splat(key[i]), change[v], load_up_to(from + i * width + v * kLanes, lanes) * decay);
          store_up_to(to + i * width + v * kLanes, state, lanes);
          read[v] = fused(splat(query[i]), state, read[v]);
          recalled[v] = fused(splat(next_key[i]), state, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < Vecs; v++) {
        store_up_to(out_[token] + place + v * kLanes, read[v] * scales(token)[query_head], lanes);
      }
      from = to, key = next_key;
    }
  }

  INLINE static void prefetch(const float* from, Index count) {
    for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i);
  }

  Matrix<float> qkv_, gates_;
  Array<float> rates_;
  DeltaHeads heads_;
  Batch batch_;
  States states_;
  Matrix<float> out_;
  Index strips_;
  float* factors_;
};

inline Op delta_rule(Context context, Arguments in) {
  DeltaRule step(context, in);
  auto prepare = [&](Index token, int) { step.prepare(token); };
  auto run = [&](Index task, int) { step.run(task); };
  co_yield Tasks(step.num_tokens(), prepare).shared_if(step.num_tokens() > 3);
  co_yield Tasks(step.num_tasks(), run);
}
