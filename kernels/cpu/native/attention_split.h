// Attention of a few query rows over one split: a fixed-size, absolutely placed stretch of one KV head's positions.
// A score is one FMA chain over the head's dimensions, and an output one chain over the split's positions.
#pragma once
#include "cache.h"

constexpr int kSplitTokens = 256;
constexpr int kQueryRows = 6, kQueryVecs = kRegisters / 8;  // the tile of both products

// The state of a softmax-weighted sum, followed in memory by that sum's `dim` floats.
struct alignas(64) Partial {
  float peak, mass;

  static Index floats(Index dim) { return sizeof(Partial) / sizeof(float) + round_up(dim, kSumLanes); }
  float* sums() { return reinterpret_cast<float*>(this + 1); }

  void clear(Index dim) {
    peak = -kInfinity, mass = 0;
    for (Index i = 0; i < dim; i += kLanes) store(sums() + i, Vec{});
  }

  // Folding a part into a cleared state copies it exactly, so splits may be computed apart and folded later.
  void fold(float part_peak, float part_mass, const float* part_sums, Index dim) {
    if (part_mass == 0) return;
    float top = std::max(peak, part_peak);
    Vec factors = exponential((indices_from(0) == 0 ? splat(peak) : splat(part_peak)) - top);
    Vec kept = splat(factors[0]), added = splat(factors[1]);
    peak = top, mass = mass * factors[0] + part_mass * factors[1];
    for (Index i = 0; i < dim; i += kLanes) store(sums() + i, load(sums() + i) * kept + load(part_sums + i) * added);
  }
};

struct Query {
  const float* vector;
  Index begin, end;  // the positions that it attends to
  Partial* state;
};

struct Split {
  const Cache& cache;
  const int32_t* table;
  Index head, dim, first;
  // The keys that will be read next, to be prefetched while this split's values are summed.
  const int32_t* next_table;
  Index next_blocks, next_head;
};

template <class Format, int Rows>
class SplitTile {
  using Stored = typename Format::Stored;

 public:
  // Between `begin` and `end` lie only positions that one of the rows attends to, so all of them are written and
  // finite: a row may give weight zero to those. Every other slot may hold NaN, and never enters a sum.
  SplitTile(const Split& split, const Query* queries)
      : split_(split),
        queries_(queries),
        table_(split.table + split.first / kBlockTokens),
        begin_(local(queries[0].begin)),
        end_(local(queries[Rows - 1].end)),
        base_(begin_ / kBlockTokens * kBlockTokens) {}

  void run() {
    if (begin_ >= end_) return;
    for (Index first = base_; first < end_; first += kQueryVecs * kLanes) score(first);
    float peaks[Rows], masses[Rows];
    for (int row = 0; row < Rows; row++) peaks[row] = mask(row);
    for (int row = 0; row < Rows; row++) masses[row] = weigh(row, peaks[row]);
    Index column = 0, dim = split_.dim;
    for (; column + kQueryVecs * kLanes <= dim; column += kQueryVecs * kLanes) sum_values<kQueryVecs>(column);
    for (; column < dim; column += kLanes) sum_values<1>(column);
    for (int row = 0; row < Rows; row++) queries_[row].state->fold(peaks[row], masses[row], sums_[row], dim);
  }

 private:
  Index local(Index position) const { return std::clamp<Index>(position - split_.first, 0, kSplitTokens); }
  Index block_of(Index token) const { return table_[std::min(token, end_ - 1) / kBlockTokens]; }

  Ints attended(int row, Index token) const {
    Index begin = local(queries_[row].begin), end = local(queries_[row].end);
    return Words(indices_from(token - begin)) < uint32_t(end - begin);
  }

  void score(Index first) {
    const Stored* keys[kQueryVecs];
    const float* queries[Rows];
    UNROLL for (int v = 0; v < kQueryVecs; v++) {
      Index token = first + v * kLanes;
      keys[v] = split_.cache.template keys<Format>(block_of(token), split_.head) + token % kBlockTokens;
    }
    UNROLL for (int row = 0; row < Rows; row++) queries[row] = queries_[row].vector;
    Vec sums[Rows][kQueryVecs] = {};
    for (Index d = 0, dim = split_.dim, half = split_.cache.half; d < dim; d++) {
      Vec key[kQueryVecs];
      UNROLL for (int v = 0; v < kQueryVecs; v++) {
        if (kPrefetch && v * kLanes % kBlockTokens == 0) __builtin_prefetch(keys[v] + d * kBlockTokens - half);
        key[v] = Format::widen(keys[v] + d * kBlockTokens);
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        Vec query = splat(queries[row][d]);
        UNROLL for (int v = 0; v < kQueryVecs; v++) sums[row][v] = fused(query, key[v], sums[row][v]);
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < kQueryVecs; v++) store(&scores_[row][first + v * kLanes], sums[row][v]);
    }
  }

  // Scales a row's scores, hides those that it may not see, and returns the largest.
  float mask(int row) {
    float scale = Format::kUnit / __builtin_sqrtf(float(split_.dim));
    return max_over(round_up(end_, kBlockTokens) - base_, [&](Index i) {
      Index token = base_ + i;
      Vec score = load(&scores_[row][token]) * scale;
      if (kScaled<Format>) score *= load(split_.cache.key_scales(block_of(token), split_.head) + i % kBlockTokens);
      score = attended(row, token) ? score : splat(-kInfinity);
      store(&scores_[row][token], score);
      return score;
    });
  }

  // Turns a row's scores into weights, and returns their sum.
  float weigh(int row, float peak) {
    if (peak == -kInfinity) return 0;
    return sum_over(end_ - base_, [&](Index i) {
      Index token = base_ + i;
      Vec weight = exponential(load(&scores_[row][token]) - peak), scaled = weight;
      if (kScaled<Format>) {
        scaled *= load(split_.cache.value_scales(block_of(token), split_.head) + i % kBlockTokens) * Format::kUnit;
      }
      store(&scores_[row][token], scaled);
      return weight;
    });
  }

  template <int Vecs>
  void sum_values(Index column) {
    Vec sums[Rows][Vecs] = {};
    const Index dim = split_.dim;
    for (Index token = begin_; token < end_;) {
      Index block = token / kBlockTokens, stop = std::min(end_, (block + 1) * kBlockTokens);
      Index offset = token % kBlockTokens * dim + column;
      const Stored *values = split_.cache.template values<Format>(table_[block], split_.head) + offset, *ahead = values;
      if (block < split_.next_blocks) {
        ahead = split_.cache.template keys<Format>(split_.next_table[block], split_.next_head) + offset;
      }
      for (; token < stop; token++, values += dim, ahead += dim) {
        Vec value[Vecs];
        UNROLL for (int v = 0; v < Vecs; v++) {
          if (kPrefetch && v * kLanes * sizeof(Stored) % 64 == 0) __builtin_prefetch(ahead + v * kLanes);
          value[v] = Format::widen(values + v * kLanes);
        }
        UNROLL for (int row = 0; row < Rows; row++) {
          Vec weight = splat(scores_[row][token]);
          UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = fused(weight, value[v], sums[row][v]);
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < Vecs; v++) store(&sums_[row][column + v * kLanes], sums[row][v]);
    }
  }

  // A full tile is bound by arithmetic, and mostly rereads what the tile before it read.
  static constexpr bool kPrefetch = Rows < kQueryRows;

  const Split& split_;
  const Query* queries_;
  const int32_t* table_;
  const Index begin_, end_, base_;
  alignas(64) float scores_[Rows][kSplitTokens + kQueryVecs * kLanes];
  alignas(64) float sums_[Rows][kMaxHeadDim];
};

// `queries` are in order of position.
template <class Format, int Rows = kQueryRows>
void attend_split(const Split& split, const Query* queries, Index count) {
  for (; count >= Rows; count -= Rows, queries += Rows) SplitTile<Format, Rows>(split, queries).run();
  if constexpr (Rows > 1) {
    if (count) attend_split<Format, Rows - 1>(split, queries, count);
  }
}
