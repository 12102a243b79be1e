// Attention to selected groups of tokens. A split's worth of them is copied into a thread's own small cache, in order,
// where the tiles of dense attention read it. Meanwhile they prefetch what will be copied next.
#pragma once
#include <numeric>

#include "attention_split.h"
#include "indexer.h"

// Walks through scattered pieces of memory, a share of a byte for each one that a tile reads.
struct PieceFetcher {
  static constexpr size_t kPieces = kSplitTokens, kWhole = 256;

  template <int Bytes>
  INLINE void advance() {
    const size_t byte = at / kWhole;
    const uintptr_t address = pieces[(byte >> piece_bits) % kPieces] + (byte & ((size_t(1) << piece_bits) - 1));
    UNROLL for (int i = 0; i < Bytes; i += 64) __builtin_prefetch(reinterpret_cast<const void*>(address + i), 0, 2);
    at += Bytes * share;
  }

  const uintptr_t* pieces;
  size_t piece_bits, share, at;  // the last two in parts of kWhole
};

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
    const Bundle bundle = start_of(task).bundle;
    const Index head = start_of(task).head, part = task % parts_, dim = heads_.dim;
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
        const Index after = first + parts_ * kSplitTokens;
        const Source own{bundle, head, first},
            next = after < longest ? Source{bundle, head, after} : start_of(task + 1);
        cache_.with_format([&]<class Format>(Format) {
          gather<Format>(own, copy);
          sum<Format>({copy, scoring_, in_order_, 0, dim, 0, {}}, queries, count, next);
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

  // A split of what a bundle attends to: the tokens of ranks from `first` on.
  struct Source {
    Bundle bundle;
    Index head, first;
  };

  Source start_of(Index task) const {
    return {bundles_[task / parts_ % num_bundles_], task / parts_ / num_bundles_ % heads_.kv,
            task % parts_ * kSplitTokens};
  }

  // Of the group of that rank in the split. The bundle's last group stands in for any after it.
  size_t slot_of(const Source& source, Index rank, bool selected, Index last) const {
    const Index token = source.bundle.first, at = std::min(source.first + rank, last) & -indexer_.ratio;
    return selected ? selection_[token][at >> std::countr_zero(size_t(indexer_.ratio))]
                    : batch_.slot(batch_.sequences[token], at);
  }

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
  void sum(const Split& split, const Query* queries, Index count, const Source& next) const {
    const Index tiles = count / kQueryRows, last = length(next.bundle.end - 1) - 1, ratio = indexer_.ratio;
    const bool selected = selects(next.bundle.first);
    uintptr_t pieces[PieceFetcher::kPieces];
    for (size_t i = 0; i < PieceFetcher::kPieces; i += 2) {
      const size_t slot = slot_of(next, std::min<Index>(i / 2 * ratio, kSplitTokens - 1), selected, last);
      const Index block = slot / kBlockTokens, offset = slot % kBlockTokens * heads_.dim;
      pieces[i] = reinterpret_cast<uintptr_t>(cache_.values<Format>(block, next.head) + offset);
      pieces[i + 1] = reinterpret_cast<uintptr_t>(cache_.keys<Format>(block, next.head) + offset);
      if (kScaled<Format>) cache_.prefetch_scales(block, next.head);
    }
    const size_t bytes = ratio * heads_.dim * sizeof(typename Format::Stored), all = kSplitTokens / ratio * 2 * bytes;
    for (Index tile = 0; tile < tiles; tile++) {
      const size_t share = PieceFetcher::kWhole / tiles;
      const PieceFetcher fetcher{pieces, size_t(std::bit_width(bytes - 1)), share, tile * share * all};
      SplitTile<Format, kQueryRows, PieceFetcher>(split, queries + tile * kQueryRows, false, false, fetcher).run();
    }
    attend_split<Format>(split, queries + tiles * kQueryRows, count % kQueryRows, false);
  }

  template <class Format>
  void gather(const Source& split, const Cache& copy) const {
    if (indexer_.ratio == 2) return gather<Format, 2>(split, copy);
    return indexer_.ratio == 4 ? gather<Format, 4>(split, copy) : gather<Format, 8>(split, copy);
  }

  template <class Format, int Ratio>
  void gather(const Source& split, const Cache& copy) const {
    using Stored = typename Format::Stored;
    constexpr int kGroups = kBlockTokens / Ratio;
    const Index dim = heads_.dim, head = split.head, last = length(split.bundle.end - 1) - 1;
    const bool selected = selects(split.bundle.first);
    for (Index block = 0; block < kSplitBlocks && split.first + block * kBlockTokens <= last; block++) {
      const Stored* keys[kGroups];
      for (int group = 0; group < kGroups; group++) {
        const Index to = group * Ratio;
        const size_t slot = slot_of(split, block * kBlockTokens + to, selected, last);
        const Index source = slot / kBlockTokens, from = slot % kBlockTokens;
        keys[group] = cache_.keys<Format>(source, head) + from * dim;
        std::copy_n(cache_.values<Format>(source, head) + from * dim, Ratio * dim,
                    copy.values<Format>(block, 0) + to * dim);
        if (kScaled<Format>) {
          std::copy_n(cache_.key_scales(source, head) + from, Ratio, copy.key_scales(block, 0) + to);
          std::copy_n(cache_.value_scales(source, head) + from, Ratio, copy.value_scales(block, 0) + to);
        }
      }
      join_keys<Ratio * sizeof(Stored)>(keys, dim, copy.keys<Format>(block, 0));
    }
  }

  // Each dimension's keys of all the groups, side by side.
  template <int Bytes, class Stored, int Groups>
  static void join_keys(const Stored* const (&keys)[Groups], Index dim, Stored* out) {
    constexpr int kRatio = Bytes / sizeof(Stored), kAtOnce = sizeof(Words) / Bytes;
    Index i = 0;
    if constexpr (Bytes >= 4 && kAtOnce >= 2) {
      for (; i + kAtOnce <= dim; i += kAtOnce) {
        Words x[Groups];
        UNROLL for (int g = 0; g < Groups; g++) x[g] = load<Words>(keys[g] + i * kRatio);
        interleave<Bytes / 4>(x);
        UNROLL for (int g = 0; g < Groups; g++) store(out + (i * Groups + g * kAtOnce) * kRatio, x[g]);
      }
    }
    for (; i < dim; i++) {
      UNROLL for (int g = 0; g < Groups; g++) std::memcpy(out + (i * Groups + g) * kRatio, keys[g] + i * kRatio, Bytes);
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
