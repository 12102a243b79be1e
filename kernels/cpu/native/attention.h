// Paged attention: how a step's rows and splits are dealt out. A row's splits are always folded in order, so its bits
// are the same whether one task walks through them or many compute them apart.
#pragma once
#include "attention_split.h"

class Attention {
 public:
  Attention(Context& context, Arguments& in)
      : q_(in.matrix()),
        heads_(in),
        batch_(in),
        cache_(in, heads_),
        out_(in.matrix()),
        window_(in.integer_or(1L << 31)),
        scoring_(in) {
    batch_.check(cache_.num_blocks);
    require(q_.columns == heads_.query * heads_.dim && out_.columns == q_.columns, "the matrices do not fit the heads");
    require(std::min(q_.tokens, out_.tokens) >= batch_.num_tokens, "more live rows than a tensor has");
    require(window_ > 0, "the window must be positive");
    for (Array<float> each : {scoring_.slopes, scoring_.sinks}) {
      require(!each.data || each.size == heads_.query, "the slopes and the sinks need a value for each head");
    }
    bundles_ = context.take<Bundle>(batch_.num_tokens);
    Index step = std::max<Index>(kTaskRows / heads_.group, 1), longest = 0;
    for (Index s = 0; s < batch_.num_sequences; s++) {
      for (Index first = batch_.query_starts[s], end = batch_.query_starts[s + 1]; first < end; first += step) {
        bundles_[num_bundles_++] = {int32_t(first), int32_t(std::min(first + step, end))};
      }
      longest = std::max<Index>(longest, batch_.positions[batch_.query_starts[s + 1] - 1] + 1);
    }
    // Few, long sequences would leave threads idle, so their splits become tasks of their own.
    Index splits = ceil_div(longest, kSplitTokens), floats = num_rows() * splits * Partial::floats(heads_.dim);
    if (splits > 1 && context.threads > 1 && num_tasks() < 8 * context.threads && context.has_room<float>(floats)) {
      parts_ = splits, partials_ = context.take<float>(floats);
    }
  }

  Index num_rows() const { return batch_.num_tokens * heads_.query; }
  Index num_tasks() const { return num_bundles_ * heads_.kv * parts_; }
  bool needs_folding() const { return partials_; }

  void attend(Index task) const {
    const Bundle& bundle = bundles_[task / parts_ / heads_.kv];
    Index head = task / parts_ % heads_.kv, width = heads_.first_query(head + 1) - heads_.first_query(head);
    for (Index first = 0, rows = (bundle.end - bundle.first) * width; first < rows; first += kTaskRows) {
      alignas(64) float states[kTaskRows * (sizeof(Partial) / sizeof(float) + kMaxHeadDim)];
      Query queries[kTaskRows];
      Index out_rows[kTaskRows];
      Index count = std::min(kTaskRows, rows - first), dim = heads_.dim;
      for (Index i = 0; i < count; i++) {
        Index token = bundle.first + (first + i) / width, query = heads_.first_query(head) + (first + i) % width;
        Index end = batch_.positions[token] + 1;
        Partial* state = partials_ ? partial(token * heads_.query + query, task % parts_)
                                   : reinterpret_cast<Partial*>(states + i * Partial::floats(dim));
        state->clear(dim);
        float slope = scoring_.slopes.data ? scoring_.slopes[query] : 0;
        queries[i] = {q_[token] + query * dim, std::max<Index>(end - window_, 0), end, slope, state};
        out_rows[i] = token * heads_.query + query;
      }
      Index begin = queries[0].begin / kSplitTokens, end = ceil_div(queries[count - 1].end, kSplitTokens);
      if (partials_) begin = std::max(begin, task % parts_), end = std::min(end, task % parts_ + 1);
      for (Index index = begin; index < end; index++) {
        Split split = describe(bundle, head, index);
        cache_.with_format([&]<class Format>(Format) { attend_split<Format>(split, queries, count); });
      }
      for (Index i = 0; i < count && !partials_; i++) finish(*queries[i].state, out_rows[i]);
    }
  }

  void fold(Index row) const {
    Partial& state = *partial(row, 0);
    for (Index part = 1; part < parts_; part++) {
      Partial& next = *partial(row, part);
      state.fold(next.peak, next.mass, next.sums(), heads_.dim);
    }
    finish(state, row);
  }

 private:
  static constexpr Index kTaskRows = 8 * kQueryRows;

  // Consecutive tokens of one sequence, which share each read of the cache.
  struct Bundle {
    int32_t first, end;
  };

  Partial* partial(Index row, Index part) const {
    return reinterpret_cast<Partial*>(partials_ + (row * parts_ + part) * Partial::floats(heads_.dim));
  }

  const int32_t* table(const Bundle& bundle) const { return batch_.table(batch_.sequences[bundle.first]); }
  Index num_blocks(const Bundle& bundle) const { return batch_.positions[bundle.end - 1] / kBlockTokens + 1; }

  // What follows a split is the head's next one, else the next head's first, else the next bundle's.
  Split describe(const Bundle& bundle, Index head, Index index) const {
    const Bundle* next = &bundle;
    Index next_head = head, skipped = (index + 1) * kSplitTokens / kBlockTokens;
    if (skipped >= num_blocks(bundle)) skipped = 0, next_head = (head + 1) % heads_.kv;
    if (!skipped && !next_head && next + 1 < bundles_ + num_bundles_) next++;
    return {cache_,
            scoring_,
            table(bundle),
            head,
            heads_.dim,
            index * kSplitTokens,
            table(*next) + skipped,
            num_blocks(*next) - skipped,
            next_head};
  }

  void finish(Partial& state, Index row) const {
    Index head = row % heads_.query;
    float* out = out_[row / heads_.query] + head * heads_.dim;
    if (scoring_.sinks.data) state.mass += exponential(splat(scoring_.sinks[head] - state.peak))[0];
    // Adding zero settles the sign of a zero, which a tile's zero weights could have changed.
    for (Index i = 0, dim = heads_.dim; i < dim; i += kLanes) {
      store_up_to(out + i, load(state.sums() + i) / state.mass + 0.0f, dim - i);
    }
    cache_.equalize(out, heads_.kv_head(head), 1, true);
  }

  Matrix<float> q_;
  Heads heads_;
  Batch batch_;
  Cache cache_;
  Matrix<float> out_;
  Index window_;
  Scoring scoring_;
  Bundle* bundles_;
  Index num_bundles_ = 0, parts_ = 1;
  float* partials_ = nullptr;
};

inline Op attention(Context context, Arguments in) {
  Attention step(context, in);
  auto attend = [&](Index task, int) { step.attend(task); };
  auto fold = [&](Index row, int) { step.fold(row); };
  co_yield Tasks(step.num_tasks(), attend);
  if (step.needs_folding()) co_yield Tasks(step.num_rows(), fold).shared_if(step.num_rows() > 64);
}
