// Paged attention: how a step's rows and splits are dealt out. A row's splits are always folded in order, so its bits
// are the same whether one task walks through them or many compute them apart.
#pragma once
#include <numeric>
#include <ranges>
#include <span>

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
        scoring_(in),
        ahead_(in.array<int32_t>()) {
    batch_.check(cache_.num_blocks);
    require(q_.columns == heads_.query * heads_.dim && out_.columns == q_.columns, "the matrices do not fit the heads");
    require(std::min(q_.tokens, out_.tokens) >= batch_.num_tokens, "more live rows than a tensor has");
    require(cache_.key_run == kBlockTokens, "the cache must keep each block's keys together");
    require(window_ > 0, "the window must be positive");
    for (Array<float> each : {scoring_.slopes, scoring_.sinks}) {
      require(!each.data || each.size == heads_.query, "the slopes and the sinks need a value for each head");
    }
    if (ahead_.data) check_ahead();
    make_bundles(context);
    Index longest = 0;
    for (Index s = 0; s < batch_.num_sequences; s++) longest = std::max(longest, length(s));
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
      Index count = std::min(kTaskRows, rows - first), dim = heads_.dim, begin = 1L << 31, end = 0;
      for (Index i = 0; i < count; i++) {
        Index token = tokens_[bundle.first + (first + i) / width];
        Index query = heads_.first_query(head) + (first + i) % width, stop = stop_of(token);
        Partial* state = partials_ ? partial(token * heads_.query + query, task % parts_)
                                   : reinterpret_cast<Partial*>(states + i * Partial::floats(dim));
        state->clear(dim);
        float slope = scoring_.slopes.data ? scoring_.slopes[query] : 0;
        const Index start = std::max<Index>(batch_.positions[token] + 1 - window_, 0);
        queries[i] = {q_[token] + query * dim, table_of(token), start, stop, slope, state};
        out_rows[i] = token * heads_.query + query;
        begin = std::min(begin, queries[i].begin / kSplitTokens), end = std::max(end, ceil_div(stop, kSplitTokens));
      }
      if (partials_) begin = std::max(begin, task % parts_), end = std::min(end, task % parts_ + 1);
      for (Index index = begin; index < end; index++) attend(bundle, head, index, {queries, size_t(count)});
      for (Index i = 0; i < count && !partials_; i++) finish(*queries[i].state, out_rows[i]);
    }
  }

  void fold(Index row) const {
    Partial& state = *partial(row, 0);
    for (Index part = 1; part < parts_; part++) state.fold(*partial(row, part), heads_.dim);
    finish(state, row);
  }

 private:
  static constexpr Index kTaskRows = 8 * kQueryRows;

  // A range of `tokens_`, which share each read of the cache: tokens of one sequence, or of several with one prefix.
  struct Bundle {
    int32_t first, end;
  };

  Index length(Index sequence) const { return batch_.positions[batch_.query_starts[sequence + 1] - 1] + 1; }
  const int32_t* table_of(Index token) const { return batch_.table(batch_.sequences[token]); }
  Index stop_of(Index token) const { return batch_.positions[token] + 1 + (ahead_.data ? ahead_[token] : 0); }

  void check_ahead() const {
    require(ahead_.size >= batch_.num_tokens, "more live rows than a tensor has");
    require(!scoring_.slopes.data, "ALiBi cannot look ahead");
    for (Index token = 0; token < batch_.num_tokens; token++) {
      const bool last = token + 1 == batch_.query_starts[batch_.sequences[token] + 1];
      require_index(ahead_[token], last ? 1 : Index(ahead_[token + 1]) + 2,
                    "a token sees past its chunk, or further than the next");
    }
  }

  void make_bundles(Context& context) {
    bundles_ = context.take<Bundle>(batch_.num_tokens), tokens_ = context.take<int32_t>(batch_.num_tokens);
    // A block belongs to one prefix, so the last block of a split stands for all up to it. That only steers the
    // schedule: `read_alike` compares every block. Sorting by these brings the longest common prefixes together.
    auto prefix = [this](int32_t sequence) {
      return std::views::iota(Index(1), length(sequence) / kSplitTokens + 1) |
             std::views::transform([table = batch_.table(sequence)](Index n) { return table[n * kSplitBlocks - 1]; });
    };
    std::span sequences(context.take<int32_t>(batch_.num_sequences), batch_.num_sequences);
    std::iota(sequences.begin(), sequences.end(), 0);
    std::ranges::sort(sequences, std::ranges::lexicographical_compare, prefix);

    const Index most = std::max<Index>(kTaskRows / heads_.group, 1);
    // Joining sequences must leave every thread a few tasks.
    const Index most_joined = std::min(most, ceil_div(batch_.num_tokens * heads_.kv, 4 * context.threads));
    int32_t placed = 0, last_key = -1;
    for (int32_t sequence : sequences) {
      const int32_t first = batch_.query_starts[sequence], count = batch_.query_starts[sequence + 1] - first;
      const int32_t key = prefix(sequence).empty() ? -1 : prefix(sequence).front(), end = placed + count;
      std::iota(tokens_ + placed, tokens_ + end, first);
      if (key >= 0 && key == last_key && end - bundles_[num_bundles_ - 1].first <= most_joined) {
        bundles_[num_bundles_ - 1].end = end;
      } else {
        for (Index i = placed; i < end; i += most) {
          bundles_[num_bundles_++] = {int32_t(i), int32_t(std::min<Index>(i + most, end))};
        }
      }
      placed = end, last_key = key;
    }
  }

  Partial* partial(Index row, Index part) const {
    return reinterpret_cast<Partial*>(partials_ + (row * parts_ + part) * Partial::floats(heads_.dim));
  }

  // Queries of two sequences can share a tile if both attend to the whole split, and find it in the same blocks.
  static bool read_alike(const Query& a, const Query& b, Index first) {
    if (a.table == b.table && (b.end == a.end || b.end == a.end + 1)) return true;  // neighbours in one sequence
    const Index block = first / kBlockTokens;
    return std::max(a.begin, b.begin) <= first && first + kSplitTokens <= std::min(a.end, b.end) &&
           std::equal(a.table + block, a.table + block + kSplitBlocks, b.table + block);
  }

  void attend(const Bundle& bundle, Index head, Index index, std::span<const Query> queries) const {
    const Index first = index * kSplitTokens;
    for (size_t begin = 0, end = 1; begin < queries.size(); begin = end++) {
      while (end < queries.size() && read_alike(queries[end - 1], queries[end], first)) end++;
      // What follows is the split's other readers, else the head's next split, else the next head's first.
      Blocks next = end < queries.size() ? blocks_from(queries[end].table, queries[end].end, head, index)
                                         : blocks_from(queries[0].table, queries[0].end, head, index + 1);
      if (next.count <= 0) next = first_blocks_after(bundle, head);
      const Split split{cache_, scoring_, queries[begin].table, head, heads_.dim, first, next};
      cache_.with_format([&]<class Format>(Format) { attend_split<Format>(split, &queries[begin], end - begin); });
    }
  }

  static Blocks blocks_from(const int32_t* table, Index length, Index head, Index split) {
    const Index count = ceil_div(length, kBlockTokens) - split * kSplitBlocks;
    return {count > 0 ? table + split * kSplitBlocks : nullptr, count, head};
  }

  Blocks first_blocks_after(const Bundle& bundle, Index head) const {
    const bool moves_on = head + 1 == heads_.kv && &bundle + 1 < bundles_ + num_bundles_;
    const Index token = tokens_[(&bundle)[moves_on].first];
    return blocks_from(table_of(token), batch_.positions[token] + 1, (head + 1) % heads_.kv, 0);
  }

  void finish(Partial& state, Index row) const {
    Index head = row % heads_.query;
    float* out = out_[row / heads_.query] + head * heads_.dim;
    if (scoring_.sinks.data) state.mass += exponential(splat(scoring_.sinks[head] - state.peak))[0];
    state.finish(out, heads_.dim);
    cache_.equalize(out, heads_.kv_head(head), 1, true);
  }

  Matrix<float> q_;
  Heads heads_;
  Batch batch_;
  Cache cache_;
  Matrix<float> out_;
  Index window_;
  Scoring scoring_;
  Array<int32_t> ahead_;
  Bundle* bundles_;
  int32_t* tokens_;  // the step's, with sequences that share a prefix side by side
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
