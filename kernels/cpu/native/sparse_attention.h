// Attention to selected groups of tokens. A split's worth of them is copied into a thread's own small cache, in order,
// where the tiles of dense attention read it.
#pragma once
#include <numeric>

#include "attention_split.h"
#include "indexer.h"

class SparseAttention {
 public:
  SparseAttention(Context& context, Arguments& in)
      : indexer_(in),
        q_(in.matrix()),
        heads_(in),
        batch_(in),
        cache_(in, heads_),
        selection_(in.matrix<int32_t>()),
        out_(in.matrix()),
        bundles_(context.take<Bundle>(batch_.num_tokens)),
        copies_(context.take<float>(context.threads * copy_floats())) {
    batch_.check(cache_.num_blocks);
    indexer_.check(selection_, batch_);
    require(cache_.key_run == indexer_.ratio, "the cache must keep each group's keys together");
    require(q_.columns == heads_.query * heads_.dim && out_.columns == q_.columns, "the matrices do not fit the heads");
    require(std::min(q_.tokens, out_.tokens) >= batch_.num_tokens, "more live rows than a tensor has");
    Index longest = 0;
    for (Index token = 0, end; token < batch_.num_tokens; token = end) {
      const Index stop =
          std::min<Index>(batch_.query_starts[batch_.sequences[token] + 1], token + kRows / heads_.group);
      for (end = token + 1; end < stop && !selects(end);) end++;
      if (selects(token)) check_selection(token);
      bundles_[num_bundles_++] = {int32_t(token), int32_t(end)};
      longest = std::max(longest, length(end - 1));
    }
    // As in dense attention, few tokens would leave threads idle.
    const Index splits = ceil_div(longest, kSplitTokens), floats = num_rows() * splits * Partial::floats(heads_.dim);
    if (splits > 1 && context.threads > 1 && num_tasks() < 8 * context.threads && context.has_room<float>(floats)) {
      parts_ = splits, partials_ = context.take<float>(floats);
    }
    std::iota(in_order_, in_order_ + kSplitBlocks, 0);
  }

  Index num_rows() const { return batch_.num_tokens * heads_.query; }
  Index num_tasks() const { return num_bundles_ * heads_.kv * parts_; }
  bool needs_folding() const { return partials_; }

  // Tasks go head by head, so that neighbours find what they select in the processor's caches.
  void attend(Index task, int thread) const {
    const Bundle& bundle = bundles_[task / parts_ % num_bundles_];
    const Index head = task / parts_ / num_bundles_, part = task % parts_, dim = heads_.dim;
    const Index width = heads_.first_query(head + 1) - heads_.first_query(head), longest = length(bundle.end - 1);
    const Cache copy = cache_.one_head(copies_ + thread * copy_floats(), kSplitBlocks);
    for (Index done = 0, rows = (bundle.end - bundle.first) * width; done < rows; done += kRows) {
      alignas(64) float states[kRows * (sizeof(Partial) / sizeof(float) + kMaxHeadDim)];
      Query queries[kRows];
      const Index count = std::min(kRows, rows - done);
      auto token_of = [&](Index i) { return bundle.first + (done + i) / width; };
      auto head_of = [&](Index i) { return heads_.first_query(head) + (done + i) % width; };
      for (Index i = 0; i < count; i++) {
        Partial* state = partials_ ? partial(token_of(i) * heads_.query + head_of(i), part)
                                   : reinterpret_cast<Partial*>(states + i * Partial::floats(dim));
        state->clear(dim);
        queries[i] = {q_[token_of(i)] + head_of(i) * dim, in_order_, 0, 0, 0, state};
      }
      for (Index first = part * kSplitTokens; first < longest; first += parts_ * kSplitTokens) {
        for (Index i = 0; i < count; i++) queries[i].end = length(token_of(i)) - first;
        cache_.with_format([&]<class Format>(Format) {
          gather<Format>(bundle.first, head, first, std::min<Index>(longest - first, kSplitTokens), copy);
          attend_split<Format>({copy, scoring_, in_order_, 0, dim, 0, {}}, queries, count);
        });
      }
      for (Index i = 0; i < count && !partials_; i++) finish(*queries[i].state, token_of(i), head_of(i));
    }
  }

  void fold(Index row) const {
    Partial& state = *partial(row, 0);
    for (Index part = 1; part < parts_; part++) state.fold(*partial(row, part), heads_.dim);
    finish(state, row / heads_.query, row % heads_.query);
  }

 private:
  static constexpr Index kRows = 16 * kQueryRows;

  // One token that selects, or neighbours in a sequence that do not, and so share each copy.
  struct Bundle {
    int32_t first, end;
  };

  bool selects(Index token) const { return indexer_.selects_at(batch_.positions[token]); }
  Index copy_floats() const { return kSplitTokens * 2 * (heads_.dim + 1); }

  // How many tokens it attends to.
  Index length(Index token) const {
    const Index all = batch_.positions[token] + 1;
    return selects(token) ? indexer_.top_k * indexer_.ratio + all % indexer_.ratio : all;
  }

  void check_selection(Index token) const {
    uint32_t most = 0, bits = 0;
    for (Index i = 0; i < selection_.columns; i++) {
      most = std::max<uint32_t>(most, selection_[token][i]), bits |= selection_[token][i];
    }
    require(most < cache_.num_blocks * kBlockTokens && bits % indexer_.ratio == 0, "a selected group is out of range");
  }

  template <class Format>
  void gather(Index token, Index head, Index first, Index count, const Cache& copy) const {
    if (indexer_.ratio == 2) return gather<Format, 2>(token, head, first, count, copy);
    if (indexer_.ratio == 4) return gather<Format, 4>(token, head, first, count, copy);
    return gather<Format, 8>(token, head, first, count, copy);
  }

  // Copies `count` of the tokens that `token` attends to, from its `first` on. The last group fills up the last block.
  template <class Format, int Ratio>
  void gather(Index token, Index head, Index first, Index count, const Cache& copy) const {
    using Stored = typename Format::Stored;
    constexpr int kGroups = kBlockTokens / Ratio;
    const Index dim = heads_.dim;
    const bool selected = selects(token);
    for (Index block = 0; block * kBlockTokens < count; block++) {
      const Stored* keys[kGroups];
      for (int group = 0; group < kGroups; group++) {
        const Index to = group * Ratio, rank = first + std::min(block * kBlockTokens + to, (count - 1) / Ratio * Ratio);
        const Index slot = selected ? selection_[token][rank / Ratio] : batch_.slot(batch_.sequences[token], rank);
        const Index source = slot / kBlockTokens, from = slot % kBlockTokens;
        keys[group] = cache_.keys<Format>(source, head) + from * dim;
        std::copy_n(cache_.values<Format>(source, head) + from * dim, Ratio * dim,
                    copy.values<Format>(block, 0) + to * dim);
        if (kScaled<Format>) {
          std::copy_n(cache_.key_scales(source, head) + from, Ratio, copy.key_scales(block, 0) + to);
          std::copy_n(cache_.value_scales(source, head) + from, Ratio, copy.value_scales(block, 0) + to);
        }
      }
      Stored* out = copy.keys<Format>(block, 0);
      for (Index i = 0; i < dim; i++) {
        UNROLL for (int group = 0; group < kGroups; group++) {
          std::memcpy(out + (i * kGroups + group) * Ratio, keys[group] + i * Ratio, Ratio * sizeof(Stored));
        }
      }
    }
  }

  Partial* partial(Index row, Index part) const {
    return reinterpret_cast<Partial*>(partials_ + (row * parts_ + part) * Partial::floats(heads_.dim));
  }

  void finish(Partial& state, Index token, Index head) const {
    float* out = out_[token] + head * heads_.dim;
    state.finish(out, heads_.dim);
    cache_.equalize(out, heads_.kv_head(head), 1, true);
  }

  Indexer indexer_;
  Matrix<float> q_;
  Heads heads_;
  Batch batch_;
  Cache cache_;
  Matrix<int32_t> selection_;
  Matrix<float> out_;
  Bundle* bundles_;
  float *copies_, *partials_ = nullptr;
  Scoring scoring_;
  int32_t in_order_[kSplitBlocks];  // the block table of a copy
  Index num_bundles_ = 0, parts_ = 1;
};

inline Op sparse_attention(Context context, Arguments in) {
  SparseAttention step(context, in);
  auto attend = [&](Index task, int thread) { step.attend(task, thread); };
  auto fold = [&](Index row, int) { step.fold(row); };
  co_yield Tasks(step.num_tasks(), attend);
  if (step.needs_folding()) co_yield Tasks(step.num_rows(), fold).shared_if(step.num_rows() > 64);
}
