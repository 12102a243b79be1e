// Latent attention of a few vectors of queries, one in each lane, over one split of a sequence's positions.
//
// Keys come in chunks that are placed absolutely, and are folded in order. A score is summed a span of dimensions at a
// time. With an int16 cache both products are exact sums of codes, at twice the rate of float32 on x86: a query gets
// codes as a span of `kernels/integer.py` does, and so do its weights in a chunk.
#pragma once
#include "attention_split.h"
#include "lanes.h"
#include "latent_cache.h"

constexpr int kLatentVecs = kRegisters == 32 ? 3 : 2, kLatentRows = kLatentVecs * kLanes;

// An arithmetic multiplies `Lanes`, which hold a group of operands each, by one group of scalars.
template <class Format>
struct LatentArithmetic {
  using Scalar = float;
  using Lanes = Vec;
  using Sums = Vec;
  static constexpr int kGroup = 1;
  static constexpr bool kCodes = false;

  static INLINE Vec dot(Vec sums, Vec lanes, const float* scalars) { return fused(splat(*scalars), lanes, sums); }
  static INLINE Vec operands(const Vec* values, Vec) { return values[0]; }
  static INLINE Vec stored(const typename Format::Stored* const* rows, Index at) { return Format::widen(rows[0] + at); }
};

template <>
struct LatentArithmetic<I16> {
  using Scalar = int16_t;
  using Lanes = ShortGroups;
  using Sums = Ints;
  static constexpr int kGroup = kShortGroup;
  static constexpr bool kCodes = true;

  static INLINE Ints dot(Ints sums, Lanes lanes, const int16_t* scalars) { return dot_shorts(sums, lanes, scalars); }

  static INLINE Lanes operands(const Vec* values, Vec factor) {
    Words codes[kGroup];
    UNROLL for (int i = 0; i < kGroup; i++) codes[i] = rounded(values[i] * factor);
    return Lanes(grouped(codes));
  }

  static INLINE Lanes stored(const int16_t* const* rows, Index at) {
    Words codes[kGroup];
    UNROLL for (int i = 0; i < kGroup; i++) codes[i] = Words(shorts_to_ints(rows[i] + at));
    return Lanes(grouped(codes));
  }
};

struct LatentQuery {
  const float* parts[2];  // by `LatentCache::Part`
  int32_t position;
  Partial* state;
};

template <class Format>
class LatentTile : LatentArithmetic<Format> {
  using Arithmetic = LatentArithmetic<Format>;
  using Arithmetic::dot, Arithmetic::kCodes, Arithmetic::kGroup, Arithmetic::operands;
  using Lanes = typename Arithmetic::Lanes;
  using Scalar = typename Arithmetic::Scalar;
  using Sums = typename Arithmetic::Sums;
  using Stored = typename Format::Stored;
  using Part = LatentCache::Part;

 public:
  // The queries are one sequence's, in order of position.
  LatentTile(const LatentCache& cache, const int32_t* table, float scale, const LatentQuery* queries, Index count)
      : cache_(cache),
        table_(table),
        queries_(queries),
        count_(count),
        vecs_(ceil_div(count, kLanes)),
        end_(queries[count - 1].position + 1) {
    for (Index first = 0; first < cache.heads.latent; first += kSpan) {
      spans_[num_spans_++] = {cache.kLatent, first, std::min(kSpan, cache.heads.latent - first)};
    }
    spans_[num_spans_++] = {cache.kRope, 0, cache.heads.rope};
    for (Index v = 0; v < vecs_; v++) read_queries(v, scale * Format::kUnit);
  }

  // Folds the split into each query's state.
  void attend(Index split) {
    const Index latent = cache_.heads.latent, stop = std::min((split + 1) * kSplitTokens, end_);
    for (Index row = 0; row < count_; row++) std::fill_n(sums_[row], latent, 0);
    for (Index v = 0; v < vecs_; v++) peaks_[v] = splat(kNoPeak), masses_[v] = Vec{};
    for (Index first = split * kSplitTokens; first < stop; first += kChunk) {
      find_keys(first);
      for (Index span = 0; span < num_spans_; span++) score(span);
      for (Index v = 0; v < vecs_; v++) weigh(v, first);
      by_tiles<kQueryVecs>(0, latent / kLanes, [&]<int Vecs>(Index v) { sum_values<Vecs>(v * kLanes); });
    }
    for (Index row = 0; row < count_; row++) {
      queries_[row].state->fold(lane(peaks_, row), lane(masses_, row), sums_[row], latent);
    }
  }

 private:
  static constexpr Index kChunk = 64, kSpan = Int16::kSpan;  // changing either changes results
  static constexpr Index kMostSpans = kMaxHeadDim / kSpan + 1;
  static constexpr int kKeyRows = kRegisters == 32 ? 8 : 6;
  // What a chunk's weights may add up to. Rounding adds 32 at most, so their sum over any codes stays under 2^31.
  static constexpr float kWeightBudget = 65536 - 64;
  // Being finite, it makes a chunk that a query cannot see an exact no-op.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();
  // Lower scores get no weight, so that a weight times a value's scale is not subnormal, which would be slow.
  static constexpr float kLeastGap = -60;

  struct Span {
    Part part;
    Index first, size;
  };

  static INLINE float lane(const Vec* vectors, Index row) { return load<float>(lanes_of<float>(vectors) + row); }
  template <class T>
  static INLINE const T* lanes_of(const void* vectors) {
    return static_cast<const T*>(vectors);
  }

  // Spare lanes repeat the last query.
  void read_queries(Index v, float scale) {
    const LatentQuery* own[kLanes];
    for (int i = 0; i < kLanes; i++) {
      own[i] = queries_ + std::min(v * kLanes + i, count_ - 1), positions_[v][i] = own[i]->position;
    }
    for (Index index = 0; index < num_spans_; index++) {
      const auto [part, first, size] = spans_[index];
      Vec values[kSpan], factor = splat(1);
      for (Index d = 0; d < size; d += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) square[i] = load_up_to(own[i]->parts[part] + first + d, size - d);
        interleave(square);
        UNROLL for (int i = 0; i < kLanes; i++) values[d + i] = square[i];
      }
      if constexpr (kCodes) factor = code_factor(values, size);
      for (Index d = 0; d < size; d += kGroup) operands_[index][d / kGroup][v] = operands(values + d, factor);
      query_scales_[index][v] = scale / factor;
    }
  }

  // As `finest_scaling<Int16>`, in each lane. It is NaN where a value is not finite.
  static INLINE Vec code_factor(const Vec* values, Index size) {
    Ints peak = Ints(splat(kLeastPeak));
    for (Index d = 0; d < size; d++) peak = larger(Ints(magnitude(values[d])), peak);
    const Vec inverse = 1.0f / Vec(peak);
    Vec squares[2] = {};
    for (Index d = 0; d < size; d += 2) {
      UNROLL for (int i = 0; i < 2; i++) {
        squares[i] = fused(values[d + i] * inverse, values[d + i] * inverse, squares[i]);
      }
    }
    Vec length = squares[0] + squares[1];
    for (int i = 0; i < kLanes; i++) length[i] = __builtin_sqrtf(length[i]);
    return smaller(splat(I16::kLargest), Int16::kLongest / length) * inverse;
  }

  // Only positions before `end_` are sure to be written. The last one stands in for the rest of its group.
  void find_keys(Index first) {
    keys_ = std::min(kChunk, end_ - first);
    for (Index key = 0; key < round_up(keys_, kGroup); key++) {
      const size_t position = std::min(first + key, end_ - 1);
      const Index slot = Index(table_[position / kBlockTokens]) * kBlockTokens + position % kBlockTokens;
      for (Part part : {cache_.kLatent, cache_.kRope}) {
        rows_[part][key] = cache_.template at<Format>(slot, part);
        scales_[part][key] = kScaled<Format> ? cache_.scale(slot, part) : 1;
      }
    }
    next_block_ = (first + kChunk) / kBlockTokens, next_byte_ = 0;
    blocks_end_ = std::min(next_block_ + kChunk / kBlockTokens, ceil_div(end_, kBlockTokens));
  }

  // Asks for a little more of the next chunk. A chunk's tiles call it about often enough to reach its end.
  INLINE void prefetch() {
    if (next_block_ >= blocks_end_) return;
    const Index slot = Index(table_[next_block_]) * kBlockTokens,
                bytes = kBlockTokens * cache_.heads.row() * sizeof(Stored);
    const char* block = lanes_of<char>(cache_.template at<Format>(slot, cache_.kRope));
    for (const Index stop = std::min<Index>(next_byte_ + 640 * sizeof(Stored), bytes); next_byte_ < stop;
         next_byte_ += 64) {
      __builtin_prefetch(block + next_byte_, 0, 2);
    }
    if (next_byte_ < bytes) return;
    if (kScaled<Format>) {
      for (Part part : {cache_.kLatent, cache_.kRope}) __builtin_prefetch(&cache_.scale(slot, part), 0, 2);
    }
    next_block_++, next_byte_ = 0;
  }

  __attribute__((noinline)) void score(Index index) {
    const auto [part, first, size] = spans_[index];
    by_tiles<kKeyRows>(0, keys_, [&]<int Keys>(Index key) __attribute__((always_inline)) {
      prefetch();
      const Scalar* keys[Keys];
      alignas(64) [[maybe_unused]] float widened[Keys][kSpan];
      UNROLL for (int k = 0; k < Keys; k++) {
        const Stored* row = rows_[part][key + k] + first;
        if constexpr (std::is_same_v<Stored, Scalar>) {
          keys[k] = row;
        } else {
          for (Index d = 0; d < size; d += kLanes) store(widened[k] + d, Format::widen(row + d));
          keys[k] = widened[k];
        }
      }
      if (vecs_ == 1) return score_tile<Keys, 1>(index, key, keys);
      vecs_ == 2 ? score_tile<Keys, 2>(index, key, keys) : score_tile<Keys, kLatentVecs>(index, key, keys);
    });
  }

  template <int Keys, int Vecs>
  INLINE void score_tile(Index index, Index key, const Scalar* const (&keys)[Keys]) {
    Sums sums[Keys][Vecs] = {};
    const Index size = spans_[index].size;
    if (size <= 0) __builtin_unreachable();
    const auto* queries = operands_[index];
    for (Index d = 0; d < size; d += kGroup, queries++) {
      Lanes lanes[Vecs];
      UNROLL for (int v = 0; v < Vecs; v++) lanes[v] = (*queries)[v];
      UNROLL for (int k = 0; k < Keys; k++) {
        UNROLL for (int v = 0; v < Vecs; v++) sums[k][v] = dot(sums[k][v], lanes[v], keys[k] + d);
      }
    }
    const float* scales = scales_[spans_[index].part] + key;
    UNROLL for (int k = 0; k < Keys; k++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        const Vec product = __builtin_convertvector(sums[k][v], Vec) * scales[k];
        scores_[key + k][v] = fused(product, query_scales_[index][v], index ? scores_[key + k][v] : Vec{});
      }
    }
  }

  // Turns a vector of queries' scores into weights, which take in the values' scales. A NaN score makes the mass NaN.
  __attribute__((noinline)) void weigh(Index v, Index first) {
    const Index keys = keys_;
    Vec weights[kChunk + 1], peak = peaks_[v], mass{}, total{}, largest = splat(kLeastPeak);
    for (Index key = 0; key < keys; key++) {
      weights[key] = positions_[v] >= int32_t(first + key) ? scores_[key][v] : splat(-kInfinity);
      peak = larger(weights[key], peak);
    }
    for (Index key = 0; key < keys; key++) {
      const Vec gap = weights[key] - peak, weight = gap <= kLeastGap ? Vec{} : bounded_exponential(gap);
      weights[key] = weight * scales_[cache_.kLatent][key];
      mass += weight, total += weights[key], largest = larger(weights[key], largest);
    }
    weights[keys] = Vec{};
    const Vec factor = kCodes ? smaller(kWeightBudget / total, I16::kLargest / largest) : splat(1);
    for (Index key = 0; key < keys; key += kGroup) weights_[key / kGroup][v] = operands(weights + key, factor);
    decays_[v] = exponential(peaks_[v] - peak), shares_[v] = Format::kUnit / factor;
    peaks_[v] = peak, masses_[v] = fused(masses_[v], decays_[v], mass);
  }

  // Here the lanes hold dimensions, and the weights are the scalars.
  template <int Vecs>
  __attribute__((noinline)) void sum_values(Index column) {
    const Index groups = ceil_div(keys_, kGroup);
    if (groups <= 0) __builtin_unreachable();
    Lanes values[kChunk / kGroup][Vecs];
    for (Index group = 0; group < groups; group++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        values[group][v] = Arithmetic::stored(rows_[cache_.kLatent] + group * kGroup, column + v * kLanes);
      }
    }
    auto tile = [&]<int Rows>(Index first) __attribute__((always_inline)) {
      prefetch();
      Sums sums[Rows][Vecs] = {};
      const Scalar* weights = lanes_of<Scalar>(weights_) + first * kGroup;
      for (Index group = 0; group < groups; group++, weights += kLatentRows * kGroup) {
        Lanes lanes[Vecs];
        UNROLL for (int v = 0; v < Vecs; v++) lanes[v] = values[group][v];
        UNROLL for (int row = 0; row < Rows; row++) {
          UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = dot(sums[row][v], lanes[v], weights + row * kGroup);
        }
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        const Vec decay = splat(lane(decays_, first + row)), share = splat(lane(shares_, first + row));
        UNROLL for (int v = 0; v < Vecs; v++) {
          float* to = sums_[first + row] + column + v * kLanes;
          store(to, fused(__builtin_convertvector(sums[row][v], Vec), share, load(to) * decay));
        }
      }
    };
    const Index whole = count_ - count_ % kQueryRows;
    for (Index first = 0; first < whole; first += kQueryRows) tile.template operator()<kQueryRows>(first);
    by_tiles<4>(whole, count_, tile);
  }

  const LatentCache& cache_;
  const int32_t* table_;
  const LatentQuery* queries_;
  const Index count_, vecs_, end_;
  Span spans_[kMostSpans];
  Index num_spans_ = 0;

  Ints positions_[kLatentVecs];
  Vec query_scales_[kMostSpans][kLatentVecs];
  Lanes operands_[kMostSpans][kSpan / kGroup][kLatentVecs];

  // Of the split. The padding keeps a tile's rows in different sets of the L1 cache.
  Vec peaks_[kLatentVecs], masses_[kLatentVecs];
  alignas(64) float sums_[kLatentRows][kMaxHeadDim + 64];

  // Of the chunk.
  Index keys_, next_block_, next_byte_, blocks_end_;
  const Stored* rows_[2][kChunk];
  float scales_[2][kChunk];
  Vec scores_[kChunk][kLatentVecs], decays_[kLatentVecs], shares_[kLatentVecs];
  Lanes weights_[kChunk / kGroup][kLatentVecs];
};
