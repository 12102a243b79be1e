// Routing tokens to experts, and summing what the experts give.
#pragma once
#include "activations.h"
#include "op.h"

// The indices of the `k` largest values so far, largest first. Of equal values, the one that came first stays ahead.
class Leaders {
 public:
  Leaders(const float* values, int32_t* indices, Index k) : values_(values), indices_(indices), k_(k) {}

  void offer(Index index) {
    auto beats = [&](Index place) { return values_[index] > values_[indices_[place]]; };
    if (count_ == k_ && !beats(k_ - 1)) return;
    Index place = count_ < k_ ? count_++ : k_ - 1;
    for (; place > 0 && beats(place - 1); place--) indices_[place] = indices_[place - 1];
    indices_[place] = int32_t(index);
  }

 private:
  const float* values_;
  int32_t* indices_;
  Index k_, count_ = 0;
};

// `routing.Routing`.
struct Routing {
  static constexpr Index kMaxGroups = 64;

  Routing(Arguments& in, Index experts) : experts(experts) {
    normalize = in.integer(), is_sigmoid = in.integer();
    groups = in.integer(), kept_groups = in.integer(), group_top = in.integer();
    eps = in.real(), scale = in.real();
    require(groups > 0 && groups <= kMaxGroups && experts % groups == 0, "the experts do not fill the groups");
    group_size = experts / groups;
    require(kept_groups > 0 && kept_groups <= groups, "the number of kept groups is out of range");
    require(group_top > 0 && group_top <= std::min<Index>(2, group_size), "a group scores by one or two experts");
  }

  // Even NaNs give `k` distinct experts that exist, since later ops index by them.
  void choose(const float* ranks, int32_t* chosen, Index k) const {
    int32_t kept[kMaxGroups] = {};
    if (groups > 1) choose_groups(ranks, kept);
    Leaders leaders(ranks, chosen, k);
    for (Index j = 0; j < kept_groups; j++) {
      for (Index e = 0; e < group_size; e++) leaders.offer(kept[j] * group_size + e);
    }
  }

  bool normalize, is_sigmoid;
  Index experts, groups, kept_groups, group_top, group_size;
  float eps, scale;

 private:
  // In the order of their indices. A softmax's ranks are logits, so they are made weights before they are summed.
  void choose_groups(const float* ranks, int32_t* kept) const {
    const float peak = *std::max_element(ranks, ranks + experts);
    auto weigh = [&](float rank) { return is_sigmoid ? rank : exponential(splat(rank - peak))[0]; };
    float scores[kMaxGroups];
    Leaders best_groups(scores, kept, kept_groups);
    for (Index group = 0; group < groups; group++) {
      int32_t top[2] = {};
      Leaders best(ranks, top, group_top);
      for (Index e = 0; e < group_size; e++) best.offer(group * group_size + e);
      scores[group] = group_top == 1 ? ranks[top[0]] : weigh(ranks[top[0]]) + weigh(ranks[top[1]]);
      best_groups.offer(group);
    }
    std::sort(kept, kept + kept_groups);
  }
};

inline Op route(Context context, Arguments in) {
  Matrix logits = in.matrix();
  const Routing rule(in, logits.columns);
  Matrix ids = in.matrix<int32_t>();
  Matrix shares = in.matrix();
  Index rows = in.live({logits.tokens, ids.tokens, shares.tokens}), experts = logits.columns, k = ids.columns;
  Array<float> bias = in.array<float>(), scales = in.array<float>();
  require(shares.columns == k && k > 0 && k <= rule.kept_groups * rule.group_size,
          "the outputs do not fit the number of experts");
  require((!bias.data || bias.size == experts) && (!scales.data || scales.size == experts),
          "the bias and the scales need a value for each expert");
  require(!bias.data || rule.is_sigmoid, "only sigmoids take a bias");
  float* sigmoids = rule.is_sigmoid ? context.take<float>(rows * experts) : nullptr;
  auto body = [&](Index row, int) {
    const float* scores = logits[row];
    for (Index i = 0; rule.is_sigmoid && i < experts; i += kLanes) {
      Vec rank = sigmoid(load_up_to(scores + i, experts - i));
      if (bias.data) rank += load_up_to(&bias[i], experts - i);
      store_up_to(sigmoids + row * experts + i, rank, experts - i);
    }
    int32_t* chosen = ids[row];
    rule.choose(rule.is_sigmoid ? sigmoids + row * experts : scores, chosen, k);
    // A group that was dropped may hold the largest logit.
    float top = rule.normalize ? scores[chosen[0]] : *std::max_element(scores, scores + experts), total = 0;
    auto weigh = [&](Vec score) { return rule.is_sigmoid ? sigmoid(score) : exponential(score - top); };
    for (Index j = 0; j < k; j++) total += shares[row][j] = weigh(splat(scores[chosen[j]]))[0];
    total += rule.eps;
    if (!rule.normalize) {
      total = rule.is_sigmoid ? 1 : sum_over(experts, [&](Index i) {
        return indices_from(i) < int32_t(experts) ? weigh(load_up_to(scores + i, experts - i)) : Vec{};
      });
    }
    for (Index j = 0; j < k; j++) {
      shares[row][j] = shares[row][j] / total * (scales.data ? scales[chosen[j]] : 1) * rule.scale;
    }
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
