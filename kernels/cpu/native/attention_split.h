// Attention of a few query rows over one split: a fixed-size, absolutely placed stretch of one KV head's positions.
// A score is one FMA chain over the head's dimensions, and an output one chain over the split's positions.
#pragma once
#include "activations.h"
#include "cache.h"

constexpr int kSplitTokens = 256, kSplitBlocks = kSplitTokens / kBlockTokens;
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
  void fold(Partial& part, Index dim) { fold(part.peak, part.mass, part.sums(), dim); }

  // Adding zero settles the sign of a zero, which a tile's zero weights could have changed.
  void finish(float* out, Index dim) {
    for (Index i = 0; i < dim; i += kLanes) store_up_to(out + i, load(sums() + i) / mass + 0.0f, dim - i);
  }
};

// As `layouts.Scoring`, with zero for a scale or a cap that is absent.
struct Scoring {
  Scoring() = default;
  explicit Scoring(Arguments& in)
      : scale(in.real_or(0)), cap(in.real_or(0)), slopes(in.array<float>()), sinks(in.array<float>()) {}

  float scale = 0, cap = 0;
  Array<float> slopes, sinks;
};

struct Query {
  const float* vector;
  const int32_t* table;
  Index begin, end;  // the positions that it attends to
  float slope;
  Partial* state;
};

struct Blocks {
  const int32_t* ids;
  Index count, head;
};

struct Split {
  const Cache& cache;
  const Scoring& scoring;
  const int32_t* table;
  Index head, dim, first;
  Blocks next;  // whose keys will be read next, and are prefetched while this split's values are summed
};

// A tile tells its `Fetcher` of every few numbers that it reads, so that one can prefetch at the same pace.
struct NoFetcher {
  template <int Bytes>
  void advance() {}
};

template <class Format, int Rows, class Fetcher = NoFetcher>
class SplitTile {
  using Stored = typename Format::Stored;

 public:
  // Between `begin` and `end` lie only positions that one of the rows attends to, so all of them are written and
  // their values finite: a row may give weight zero to those. Every other slot may hold NaN, and never enters a sum.
  SplitTile(const Split& split, const Query* queries, bool first, bool last, Fetcher fetcher = {})
      : fetcher_(fetcher),
        split_(split),
        queries_(queries),
        first_(first),
        last_(last),
        table_(split.table + split.first / kBlockTokens),
        begin_(local(queries[0].begin)),
        end_(local(queries[Rows - 1].end)),
        base_(begin_ / kBlockTokens * kBlockTokens),
        shared_begin_(local(queries[Rows - 1].begin)),
        shared_end_(local(queries[0].end)),
        scale_(split.scoring.scale ? Format::kUnit * split.scoring.scale
                                   : Format::kUnit / __builtin_sqrtf(float(split.dim))) {}

  void run() {
    if (begin_ >= end_) return;
    std::fill_n(peaks_, Rows, splat(kNoPeak));
    for (Index first = base_; first < round_up(end_, kBlockTokens); first += kQueryVecs * kLanes) score(first);
    for (int row = 0; (split_.scoring.cap || split_.scoring.slopes.data) && row < Rows; row++) reshape(row);
    float peaks[Rows], masses[Rows];
    UNROLL for (int row = 0; row < Rows; row++) peaks[row] = max_over(kLanes, [&](Index) { return peaks_[row]; });
    weigh(peaks, masses);
    Index column = 0, dim = split_.dim;
    for (; column + kQueryVecs * kLanes <= dim; column += kQueryVecs * kLanes) sum_values<kQueryVecs>(column);
    for (; column < dim; column += kLanes) sum_values<1>(column);
    for (int row = 0; row < Rows; row++) queries_[row].state->fold(peaks[row], masses[row], sums_[row], dim);
  }

 private:
  Index local(Index position) const { return std::clamp<Index>(position - split_.first, 0, kSplitTokens); }
  Index block_of(Index token) const { return table_[size_t(std::min(token, end_ - 1)) / kBlockTokens]; }

  const Stored* keys_of(Index token) const {
    return split_.cache.template keys<Format>(block_of(token), split_.head) + size_t(token) % kBlockTokens;
  }

  void score(Index first) {
    const Stored *keys[kQueryVecs], *ahead[kQueryVecs];
    const float* queries[Rows];
    UNROLL for (int v = 0; v < kQueryVecs; v++) {
      keys[v] = keys_of(first + v * kLanes);
      ahead[v] = first_ ? keys[v] - split_.cache.half : keys_of(first + (kQueryVecs + v) * kLanes);
    }
    UNROLL for (int row = 0; row < Rows; row++) queries[row] = queries_[row].vector;
    Vec sums[Rows][kQueryVecs] = {};
    Fetcher fetcher = fetcher_;  // in registers
    for (Index pair = 0, dim = split_.dim; pair < dim; pair += 2) {
      UNROLL for (int v = 0; v < kQueryVecs; v += kBlockTokens / kLanes)
          __builtin_prefetch(ahead[v] + pair * kBlockTokens);
      UNROLL for (int i = 0; i < 2; i++) {
        fetcher.template advance<kQueryVecs * kLanes * sizeof(Stored)>();
        Vec key[kQueryVecs];
        UNROLL for (int v = 0; v < kQueryVecs; v++) key[v] = Format::widen(keys[v] + (pair + i) * kBlockTokens);
        UNROLL for (int row = 0; row < Rows; row++) {
          Vec query = splat(queries[row][pair + i]);
          UNROLL for (int v = 0; v < kQueryVecs; v++) sums[row][v] = fused(query, key[v], sums[row][v]);
        }
      }
    }
    fetcher_ = fetcher;
    UNROLL for (int v = 0; v < kQueryVecs; v++) {
      Index token = first + v * kLanes;
      Vec scale = splat(scale_);
      if (kScaled<Format>)
        scale *= load(split_.cache.key_scales(block_of(token), split_.head) + size_t(token) % kBlockTokens);
      bool all_attend = token >= shared_begin_ && token + kLanes <= shared_end_;
      UNROLL for (int row = 0; row < Rows; row++) {
        Vec score = sums[row][v] * scale;
        if (!all_attend) [[unlikely]]
          score = attended(row, token) ? score : splat(-kInfinity);
        store(&scores_[row][token], score);
        peaks_[row] = larger(score, peaks_[row]);
      }
    }
  }

  INLINE Ints attended(int row, Index token) const {
    Index begin = local(queries_[row].begin), end = local(queries_[row].end);
    return Words(indices_from(token - begin)) < uint32_t(end - begin);
  }

  // The soft cap and ALiBi, in a pass of their own that most models never take.
  void reshape(int row) {
    const Query& query = queries_[row];
    peaks_[row] = splat(kNoPeak);
    for (Index token = base_; token < end_; token += kLanes) {
      Vec score = load(&scores_[row][token]);
      Vec ahead = __builtin_convertvector(indices_from(split_.first + token + 1 - query.end), Vec);
      if (split_.scoring.cap) score = soft_cap(score, split_.scoring.cap);
      score = attended(row, token) ? fused(ahead, splat(query.slope), score) : splat(-kInfinity);
      store(&scores_[row][token], score);
      peaks_[row] = larger(score, peaks_[row]);
    }
  }

  // Turns the scores into weights, and gives each row's sum of them, which a NaN score makes NaN. The rows go side by
  // side, since one alone would wait for its own long chains.
  INLINE void weigh(const float* peaks, float* masses) {
    Vec lanes[Rows][kSumLanes / kLanes] = {};
    for (Index first = base_; first < end_; first += kBlockTokens) {
      UNROLL for (int i = 0; i < kBlockTokens; i += kLanes) {
        Vec scale{};
        if (kScaled<Format>) scale = load(split_.cache.value_scales(block_of(first), split_.head) + i) * Format::kUnit;
        UNROLL for (int row = 0; row < Rows; row++) {
          Vec gap = load(&scores_[row][first + i]) - peaks[row];
          Vec weight = gap <= kLeastGap ? Vec{} : bounded_exponential(gap);
          store(&scores_[row][first + i], kScaled<Format> ? weight * scale : weight);
          lanes[row][i / kLanes] += weight;
        }
      }
    }
    static_assert(kBlockTokens == kSumLanes);
    UNROLL for (int row = 0; row < Rows; row++) {
      masses[row] = sum_over(kSumLanes, [&](Index i) { return lanes[row][i / kLanes]; });
    }
  }

  template <int Vecs>
  void sum_values(Index column) {
    Vec sums[Rows][Vecs] = {};
    const Index dim = split_.dim;
    Fetcher fetcher = fetcher_;
    for (Index token = begin_; token < end_;) {
      Index block = size_t(token) / kBlockTokens, stop = std::min(end_, (block + 1) * kBlockTokens);
      Index offset = size_t(token) % kBlockTokens * dim + column;
      const Stored *values = split_.cache.template values<Format>(table_[block], split_.head) + offset, *ahead = values;
      if (!last_) {
        ahead = split_.cache.template values<Format>(block_of(stop), split_.head) + offset;
      } else if (block < split_.next.count) {
        ahead = split_.cache.template keys<Format>(split_.next.ids[block], split_.next.head) + offset;
        if (kScaled<Format>) split_.cache.prefetch_scales(split_.next.ids[block], split_.next.head);
      }
      for (; token < stop; token++, values += dim, ahead += dim) {
        fetcher.template advance<Vecs * kLanes * sizeof(Stored)>();
        Vec value[Vecs];
        UNROLL for (int v = 0; v < Vecs; v++) {
          if (v * kLanes * sizeof(Stored) % 64 == 0) __builtin_prefetch(ahead + v * kLanes);
          value[v] = Format::widen(values + v * kLanes);
        }
        UNROLL for (int row = 0; row < Rows; row++) {
          Vec weight = splat(scores_[row][token]);
          UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = fused(weight, value[v], sums[row][v]);
        }
      }
    }
    fetcher_ = fetcher;
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < Vecs; v++) store(&sums_[row][column + v * kLanes], sums[row][v]);
    }
  }

  // Being finite, it gives weight zero to the positions of a row that attends to none.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();
  // Lower scores get no weight, so that a weight times a value's scale is not subnormal, which would be slow.
  static constexpr float kLeastGap = -60;

  [[no_unique_address]] Fetcher fetcher_;
  const Split& split_;
  const Query* queries_;
  // To keep memory busy, a split's first tile prefetches its values, and its last tile the next split's keys. Otherwise
  // a tile rereads what is in the L2 cache, and looks only a few blocks ahead.
  const bool first_, last_;
  const int32_t* table_;
  const Index begin_, end_, base_, shared_begin_, shared_end_;
  const float scale_;
  Vec peaks_[Rows];
  alignas(64) float scores_[Rows][kSplitTokens + kQueryVecs * kLanes];
  alignas(64) float sums_[Rows][kMaxHeadDim];
};

// Within the split, `queries` are in order of position.
template <class Format, int Rows = kQueryRows>
void attend_split(const Split& split, const Query* queries, Index count, bool first = true) {
  for (; count >= Rows; count -= Rows, queries += Rows, first = false) {
    SplitTile<Format, Rows>(split, queries, first, count == Rows).run();
  }
  if constexpr (Rows > 1) {
    if (count) attend_split<Format, Rows - 1>(split, queries, count, first);
  }
}
