// The scan of a Mamba-2 layer. Like the ops of `recurrent.h`, it goes through a sequence's tokens in order.
#pragma once
#include "recurrent.h"

struct MambaHeads {
  static constexpr Index kMaxDim = 256;

  explicit MambaHeads(Arguments& in)
      : count(in.integer()),
        num_groups(in.integer()),
        dim(in.integer()),
        state_dim(in.integer()),
        group(in.integer()),
        offset(in.integer()),
        min_step(in.real()),
        max_step(in.real()) {
    require(std::min(dim, state_dim) > 0 && std::max(dim, state_dim) <= kMaxDim, "a head's sizes must be at most 256");
    require(count > 0 && offset >= 0 && offset < group && ceil_div(count + offset, group) == num_groups,
            "the heads do not fit the groups");
  }

  Index count, num_groups, dim, state_dim, group, offset;
  float min_step, max_step;
};

// A task is one head of one sequence. Its state is stored as strips of a vector's width, each [state_dim][width].
// A pass takes each vector of it through several tokens in a register, which is the same arithmetic as one at a time.
class SelectiveScan {
 public:
  explicit SelectiveScan(Arguments& in)
      : xbc_(in.matrix()),
        gate_(in.matrix()),
        steps_(in.matrix()),
        rates_(in.array<float>()),
        heads_(in),
        batch_(in),
        states_(in, batch_, heads_.count * heads_.state_dim * heads_.dim),
        out_(in.matrix()) {
    require(out_.columns == heads_.count * heads_.dim && gate_.columns == out_.columns &&
                xbc_.columns == out_.columns + 2 * heads_.num_groups * heads_.state_dim &&
                steps_.columns == heads_.count && rates_.size == 3 * heads_.count,
            "the matrices do not fit the heads");
    require(std::min({xbc_.tokens, gate_.tokens, steps_.tokens, out_.tokens}) >= batch_.num_tokens,
            "more live rows than a tensor has");
  }

  Index num_tasks() const { return batch_.num_sequences * heads_.count; }

  void run(Index task) const {
    const Index sequence = task / heads_.count, head = task % heads_.count, size = heads_.state_dim * heads_.dim;
    alignas(64) float unsaved[MambaHeads::kMaxDim * MambaHeads::kMaxDim];
    const float* from = states_.before(sequence, head * size);
    if (!from) std::fill_n(unsaved, size, 0.0f), from = unsaved;

    for (Index token = batch_.query_starts[sequence], end = batch_.query_starts[sequence + 1]; token < end;) {
      bool full = token + kTokens <= end;
      for (int t = 0; full && t < kTokens - 1; t++) full = !states_.after(token + t, 0);
      const Index next = token + (full ? kTokens : 1);
      float* to = states_.after(next - 1, head * size) ?: unsaved;
      full ? pass<kTokens>(head, token, end, from, to) : pass<1>(head, token, end, from, to);
      from = to, token = next;
    }
  }

 private:
  static constexpr int kTokens = std::min(kLanes, kRegisters / 4);

  template <int Tokens>
  void pass(Index head, Index first, Index end, const float* from, float* to) const {
    Vec logit{};
    UNROLL for (int t = 0; t < Tokens; t++) logit[t] = steps_[first + t][head] + rates_[heads_.count + head];
    const Vec step = smaller(splat(heads_.max_step), larger(splat(heads_.min_step), softplus(logit)));
    const Vec rate = exponential(splat(rates_[head])) * step;
    // A smaller decay would make subnormals of the state, which are slow.
    const Vec decay = rate > 40.0f ? Vec{} : exponential(-rate);
    for (Index column = 0; column < heads_.dim; column += kLanes) {
      const Index start = column * heads_.state_dim;
      if (column + kLanes <= heads_.dim) {
        strip<Tokens, true>(head, column, first, end, step, decay, from + start, to + start);
      } else {
        strip<Tokens, false>(head, column, first, end, step, decay, from + start, to + start);
      }
    }
  }

  // `step` and `decay` have a lane for each token.
  template <int Tokens, bool Whole>
  INLINE void strip(Index head, Index column, Index first, Index end, Vec step, Vec decay, const float* from,
                    float* to) const {
    const Index width = Whole ? kLanes : heads_.dim - column, place = head * heads_.dim + column;
    const Index state_dim = heads_.state_dim, stride = xbc_.stride;
    const float* b = xbc_[first] + out_.columns + (head + heads_.offset) / heads_.group * state_dim;
    const float* c = b + heads_.num_groups * state_dim;
    Vec written[Tokens], decays[Tokens], read[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) {
      const Vec x = load_up_to(xbc_[first + t] + place, width);
      written[t] = x * step[t], decays[t] = splat(decay[t]), read[t] = x * rates_[2 * heads_.count + head];
      __builtin_prefetch(gate_[first + t] + place), __builtin_prefetch(out_[first + t] + place);
      if (const Index ahead = first + Tokens + t; ahead < end) {
        __builtin_prefetch(xbc_[ahead] + place), __builtin_prefetch(steps_[ahead] + head);
      }
    }
    for (Index i = 0; i < state_dim; i++) {
      Vec state = load_up_to(from + i * width, width);
      UNROLL for (int t = 0; t < Tokens; t++) {
        state = fused(state, decays[t], written[t] * b[t * stride + i]);
        read[t] = fused(state, splat(c[t * stride + i]), read[t]);
      }
      store_up_to(to + i * width, state, width);
    }
    UNROLL for (int t = 0; t < Tokens; t++) {
      const Vec gate = load_up_to(gate_[first + t] + place, width);
      store_up_to(out_[first + t] + place, read[t] * times_sigmoid(gate, gate), width);
    }
  }

  // Steps are small, so what the sum with 1 rounds away is put back. The smallest would make subnormals too.
  INLINE static Vec softplus(Vec x) {
    const Vec small = magnitude(x) > 40.0f ? Vec{} : exponential(-magnitude(x)), sum = 1.0f + small;
    return larger(Vec{}, x) + (logarithm(sum) + (small - (sum - 1.0f)) / sum);
  }

  Matrix<float> xbc_, gate_, steps_;
  Array<float> rates_;
  MambaHeads heads_;
  Batch batch_;
  States states_;
  Matrix<float> out_;
};

inline Op selective_scan(Context, Arguments in) {
  SelectiveScan scan(in);
  auto run = [&](Index task, int) { scan.run(task); };
  co_yield Tasks(scan.num_tasks(), run);
}
