// Latent attention: how a step's rows and splits are dealt out. A row is one head of a token. Its splits are always
// folded in order, so its bits are the same whether one task walks through them or many compute them apart.
#pragma once
#include "latent_tile.h"

class LatentAttention {
 public:
  LatentAttention(Context& context, Arguments& in)
      : absorbed_(in.matrix()),
        q_(in.matrix()),
        heads_(in),
        batch_(in),
        cache_(in, heads_),
        out_(in.matrix()),
        scale_(in.real()) {
    batch_.check(cache_.num_blocks);
    require(q_.columns == heads_.query * heads_.dim() && absorbed_.columns == heads_.query * heads_.latent &&
                out_.columns == absorbed_.columns,
            "the matrices do not fit the heads");
    require(std::min({absorbed_.tokens, q_.tokens, out_.tokens}) >= batch_.num_tokens,
            "more live rows than a tensor has");
    Index splits = 0;
    for (Index s = 0; s < batch_.num_sequences; s++) {
      splits = std::max<Index>(splits, batch_.positions[batch_.query_starts[s + 1] - 1] / kSplitTokens + 1);
    }
    tile_starts_ = context.take<Index>(batch_.num_sequences + 1);
    count_tiles();
    // Few, long sequences would leave threads idle, so their splits become tasks of their own. Else tiles get shorter.
    const Index floats = num_rows() * splits * Partial::floats(heads_.latent);
    if (splits > 1 && context.threads > 1 && num_tasks() < 8 * context.threads && context.has_room<float>(floats)) {
      parts_ = splits, partials_ = context.take<float>(floats);
    }
    while (num_tasks() < context.threads && tile_rows_ > kLanes) tile_rows_ -= kLanes, count_tiles();
  }

  Index num_rows() const { return batch_.num_tokens * heads_.query; }
  Index num_tasks() const { return tile_starts_[batch_.num_sequences] * parts_; }
  bool needs_folding() const { return partials_; }

  void attend(Index task) const {
    const Index tile = task / parts_, part = task % parts_, latent = heads_.latent;
    const Index sequence = std::upper_bound(tile_starts_, tile_starts_ + batch_.num_sequences, tile) - tile_starts_ - 1;
    const Index first = batch_.query_starts[sequence] * heads_.query + (tile - tile_starts_[sequence]) * tile_rows_;
    const Index count = std::min(tile_rows_, batch_.query_starts[sequence + 1] * heads_.query - first);
    if (count <= 0) __builtin_unreachable();
    alignas(64) float states[kLatentRows * (sizeof(Partial) / sizeof(float) + kMaxHeadDim)];
    LatentQuery queries[kLatentRows];
    for (Index i = 0; i < count; i++) {
      const Index token = (first + i) / heads_.query, head = (first + i) % heads_.query;
      Partial* state =
          partials_ ? partial(first + i, part) : reinterpret_cast<Partial*>(states + i * Partial::floats(latent));
      state->clear(latent);
      const float* rope = q_[token] + head * heads_.dim() + heads_.plain;
      queries[i] = {{absorbed_[token] + head * latent, rope}, batch_.positions[token], state};
    }
    const Index splits = queries[count - 1].position / kSplitTokens + 1;
    if (part >= splits) return;
    with_cache_format(cache_.type, [&]<class Format>(Format) {
      LatentTile<Format> rows(cache_, batch_.table(sequence), scale_, queries, count);
      for (Index split = part; split < (partials_ ? part + 1 : splits); split++) rows.attend(split);
    });
    for (Index i = 0; i < count && !partials_; i++) finish(*queries[i].state, first + i);
  }

  void fold(Index row) const {
    Partial& state = *partial(row, 0);
    for (Index part = 1; part < parts_; part++) {
      Partial& next = *partial(row, part);
      state.fold(next.peak, next.mass, next.sums(), heads_.latent);
    }
    finish(state, row);
  }

 private:
  void count_tiles() {
    tile_starts_[0] = 0;
    for (Index s = 0; s < batch_.num_sequences; s++) {
      const Index rows = (batch_.query_starts[s + 1] - batch_.query_starts[s]) * heads_.query;
      tile_starts_[s + 1] = tile_starts_[s] + ceil_div(rows, tile_rows_);
    }
  }

  Partial* partial(Index row, Index part) const {
    return reinterpret_cast<Partial*>(partials_ + (row * parts_ + part) * Partial::floats(heads_.latent));
  }

  void finish(Partial& state, Index row) const {
    float* out = out_[row / heads_.query] + row % heads_.query * heads_.latent;
    const float inverse = 1 / state.mass;
    // Adding zero settles the sign of a zero, which a tile's zero weights could have changed.
    for (Index i = 0; i < heads_.latent; i += kLanes) store(out + i, load(state.sums() + i) * inverse + 0.0f);
  }

  Matrix<float> absorbed_, q_;
  LatentHeads heads_;
  Batch batch_;
  LatentCache cache_;
  Matrix<float> out_;
  float scale_;
  Index* tile_starts_;  // each sequence's first tile, and the end of the last one's
  Index tile_rows_ = kLatentRows, parts_ = 1;
  float* partials_ = nullptr;
};

inline Op latent_attention(Context context, Arguments in) {
  LatentAttention step(context, in);
  auto attend = [&](Index task, int) { step.attend(task); };
  auto fold = [&](Index row, int) { step.fold(row); };
  co_yield Tasks(step.num_tasks(), attend);
  if (step.needs_folding()) co_yield Tasks(step.num_rows(), fold).shared_if(step.num_rows() > 16);
}
