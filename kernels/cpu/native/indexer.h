// The indexer of sparse attention. A product is one FMA chain over a head, and a score adds the heads in order.
#pragma once
#include "batch.h"
#include "norms.h"
#include "rope.h"

constexpr int kMaxIndexHeads = 64, kMaxIndexDim = 256, kIndexAxes = 3;

// As `layouts.Indexer`.
struct Indexer {
  explicit Indexer(Arguments& in) : heads(in.integer()), dim(in.integer()), ratio(in.integer()), top_k(in.integer()) {
    require(heads > 0 && heads <= kMaxIndexHeads && dim > 0 && dim <= kMaxIndexDim, "the indexer's heads do not fit");
    require(ratio == 2 || ratio == 4 || ratio == 8, "a group must have 2, 4 or 8 tokens");
    require(top_k > 0 && top_k < 1L << 31, "the indexer must select some groups");
  }

  Index groups_at(Index position) const { return (position + 1) / ratio; }  // that are complete
  bool selects_at(Index position) const { return groups_at(position) > top_k; }
  Index num_blocks(Array<float> keys) const { return keys.size * ratio / (dim * kBlockTokens); }

  void check(const Matrix<float>& q, const Batch& batch, Array<float> keys) const {
    batch.check(num_blocks(keys));
    require(q.tokens >= batch.num_tokens && q.columns == heads * dim, "the queries do not fit the indexer");
  }

  void check(const Matrix<int32_t>& selection, const Batch& batch) const {
    require(selection.tokens >= batch.num_tokens && selection.columns == top_k + 1, "the selection does not fit");
  }

  Index heads, dim, ratio, top_k;
};

inline Op rope_and_store_index(Context, Arguments in) {
  const Indexer indexer(in);
  const Matrix q = in.matrix(), pooled = in.matrix();
  Norm norm{.kind = Norm::Kind::Rms, .eps = 0, .weight = in.array<float>(), .bias = {}};
  norm.eps = in.real();
  const Matrix rotary = in.matrix();
  const Batch batch(in);
  const Array<float> keys = in.array<float>();
  const Array<int32_t> first_shifts = in.array<int32_t>();
  const Index dim = indexer.dim, ratio = indexer.ratio, pairs = rotary.columns / 2;
  indexer.check(q, batch, keys);
  require(pooled.tokens >= batch.num_tokens && pooled.columns == dim && rotary.columns <= dim &&
              norm.weight.size == 2 * dim && first_shifts.size * dim == keys.size * kIndexAxes,
          "the matrices do not fit the indexer");
  const Angles angles(in, rotary, batch.positions, batch.num_tokens);
  require(!angles.num_axes() || angles.num_axes() == kIndexAxes, "the indexer takes one axis or three");

  auto group_of = [&](Index token) { return batch.slot(token) / ratio; };
  auto ends_group = [&](Index token) { return batch.positions[token] % ratio == ratio - 1; };
  for (Index token = 0; token < batch.num_tokens; token++) {
    int32_t* kept = &first_shifts[group_of(token) * kIndexAxes];
    if (batch.positions[token] % ratio == 0) std::copy_n(angles.shifts(token), angles.num_axes(), kept);
    if (ends_group(token)) angles.check(batch.positions[token] + 1 - ratio, kept);
  }
  auto body = [&](Index token, int) {
    float room[kMaxHeadDim];
    auto prepare = [&](const float* from, float* to, Index gains, const float* turns) {
      norm.apply(from, to, dim, gains);
      rotate(to, turns, turns + pairs, pairs);
    };
    const float* own = angles.of(token, room);
    for (float* head = q[token]; head < q[token] + q.columns; head += dim) prepare(head, head, 0, own);
    if (!ends_group(token)) return;
    const Index group = group_of(token), first = batch.positions[token] + 1 - ratio;
    prepare(pooled[token], &keys[group * dim], dim, angles.at(first, &first_shifts[group * kIndexAxes], room));
  };
  co_yield each_row(batch.num_tokens, q.columns, body);
}

// Works through a step's tokens in passes, each of as many as the scores have rows.
class GroupSelector {
 public:
  GroupSelector(Context& context, Arguments& in)
      : indexer_(in),
        q_(in.matrix()),
        batch_(in),
        keys_(in.array<float>()),
        scores_(in.matrix()),
        out_(in.matrix<int32_t>()),
        tiles_(context.take<Tile>(batch_.num_tokens)) {
    indexer_.check(q_, batch_, keys_);
    indexer_.check(out_, batch_);
    for (Index token = 0; token < batch_.num_tokens; token++) {
      require(scores_.tokens > 0 && groups_of(token) <= scores_.columns, "a sequence's scores have no room");
    }
  }

  // Moves on to the next pass, if any token is left that has a choice to make.
  bool advance() {
    auto selects = [this](Index token) { return indexer_.selects_at(batch_.positions[token]); };
    for (first_ = end_; first_ < batch_.num_tokens && !selects(first_);) first_++;
    end_ = std::min(first_ + scores_.tokens, batch_.num_tokens), num_tiles_ = stretches_ = 0;
    for (Index token = first_, count; token < end_; token += count) {
      count = 1;
      if (!selects(token)) continue;
      const Index stop = std::min<Index>(batch_.query_starts[batch_.sequences[token] + 1], end_);
      count = std::min(stop - token, kColumns / indexer_.heads);
      tiles_[num_tiles_++] = {int32_t(token), int32_t(count)};
      stretches_ = std::max(stretches_, ceil_div(groups_of(token + count - 1), kStretch));
    }
    return num_tiles_;
  }

  Index num_tasks() const { return num_tiles_ * stretches_; }
  Index num_rows() const { return end_ - first_; }

  void score(Index task) const {
    const auto [token, count] = tiles_[task % num_tiles_];
    const Index begin = task / num_tiles_ * kStretch, end = std::min(begin + kStretch, groups_of(token + count - 1));
    if (begin >= end) return;
    const Index dim = indexer_.dim, used = count * indexer_.heads, columns = round_up(used, kLanes);
    alignas(64) float queries[kMaxIndexDim * kColumns];  // [dim][head][token]
    for (Index column = 0; column < columns; column++) {
      const float* head = column < used ? q_[token + column % count] + column / count * dim : nullptr;
      for (Index i = 0; i < dim; i++) queries[i * columns + column] = head ? head[i] : 0;
    }
    const int32_t* table = batch_.table(batch_.sequences[token]);
    auto key_of = [&](Index group) { return &keys_[slot_of(table, std::min(group, end - 1)) / indexer_.ratio * dim]; };
    alignas(64) float products[kKeys][kColumns + kLanes] = {};
    for (Index group = begin; group < end; group += kKeys) {
      const float* keys[kKeys];
      for (int k = 0; k < kKeys; k++) {
        keys[k] = key_of(group + k);
        const float* ahead = key_of(group + kKeys + k);
        for (Index i = 0; i < dim; i += 16) __builtin_prefetch(ahead + i);
      }
      Index column = 0;
      for (; column + 2 * kLanes <= columns; column += 2 * kLanes)
        multiply<2>(queries, columns, column, keys, products);
      if (column < columns) multiply<1>(queries, columns, column, keys, products);
      for (Index k = 0; k < std::min<Index>(kKeys, end - group); k++) {
        for (Index t = 0; t < count; t += kLanes) {
          Vec total{};
          for (column = t; column < used; column += count) total += load(&products[k][column]);
          for (Index i = t; i < std::min<Index>(t + kLanes, count); i++) {
            scores_[token - first_ + i][group + k] = total[i - t];
          }
        }
      }
    }
  }

  void choose(Index row) const {
    const Index token = first_ + row, groups = groups_of(token), top_k = indexer_.top_k;
    if (groups <= top_k) return;
    // No score is negative or NaN, so their bits are in their order. `above` of them reach `high`, and never too many.
    const float* scores = scores_[row];
    int32_t low = 0, high = std::bit_cast<int32_t>(kInfinity) + 1;
    Index above = 0;
    while (high - low > 1 && above < top_k) {
      const int32_t middle = low + (high - low) / 2;
      const Index count = count_reaching(scores, groups, middle);
      count > top_k ? low = middle : (above = count, high = middle);
    }
    const int32_t* table = batch_.table(batch_.sequences[token]);
    int32_t* out = out_[token];
    for (Index group = 0, taken = 0, ties = top_k - above; taken < top_k; group++) {
      const int32_t bits = std::bit_cast<int32_t>(scores[group]);
      const bool ties_in = bits == high - 1 && ties > 0;
      out[taken] = int32_t(group);
      taken += bits >= high || ties_in, ties -= ties_in;
    }
    out[top_k] = int32_t(batch_.positions[token] / indexer_.ratio);
    for (Index i = 0; i <= top_k; i++) out[i] = int32_t(slot_of(table, out[i]));
  }

 private:
  static constexpr Index kColumns = kMaxIndexHeads;  // heads of neighbouring tokens, which share each read of a key
  static constexpr Index kStretch = 1024;            // groups in a task
  static constexpr int kKeys = kRegisters / 4;

  struct Tile {
    int32_t token, count;
  };

  Index groups_of(Index token) const { return indexer_.groups_at(batch_.positions[token]); }

  size_t slot_of(const int32_t* table, Index group) const {
    const size_t position = group * indexer_.ratio;
    return size_t(table[position / kBlockTokens]) * kBlockTokens + position % kBlockTokens;
  }

  template <int Vecs>
  INLINE void multiply(const float* queries, Index columns, Index column, const float* const (&keys)[kKeys],
                       float (&products)[kKeys][kColumns + kLanes]) const {
    Vec sums[kKeys][Vecs] = {};
    for (Index i = 0, dim = indexer_.dim; i < dim; i++) {
      UNROLL for (int k = 0; k < kKeys; k++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
          sums[k][v] = fused(splat(keys[k][i]), load(queries + i * columns + column + v * kLanes), sums[k][v]);
        }
      }
    }
    UNROLL for (int k = 0; k < kKeys; k++) {
      UNROLL for (int v = 0; v < Vecs; v++) store(&products[k][column + v * kLanes], larger(sums[k][v], Vec{}));
    }
  }

  // `least` is positive, so the zeros past the end do not count.
  static Index count_reaching(const float* scores, Index size, int32_t least) {
    Ints counts{};
    for (Index i = 0; i < size; i += kLanes) counts -= Ints(load_up_to(scores + i, size - i)) >= least;
    Index count = 0;
    for (int lane = 0; lane < kLanes; lane++) count += counts[lane];
    return count;
  }

  Indexer indexer_;
  Matrix<float> q_;
  Batch batch_;
  Array<float> keys_;
  Matrix<float> scores_;
  Matrix<int32_t> out_;
  Tile* tiles_;
  Index first_ = 0, end_ = 0, num_tiles_ = 0, stretches_ = 0;
};

inline Op select_groups(Context context, Arguments in) {
  GroupSelector step(context, in);
  auto score = [&](Index task, int) { step.score(task); };
  auto choose = [&](Index row, int) { step.choose(row); };
  while (step.advance()) {
    co_yield Tasks(step.num_tasks(), score);
    co_yield Tasks(step.num_rows(), choose);
  }
}
