// Bidirectional attention in float32. Keys and values are read where they lie.
#pragma once
#include "bidirectional_task.h"

class FloatBidirectional : public BidirectionalTasks {
 public:
  FloatBidirectional(Context& context, const BidirectionalCall& call) : BidirectionalTasks(context, call, 384) {}

  void attend(Index task) const {
    const auto [run, first] = pieces_[task / heads_.query];
    const Index head = task % heads_.query, end = end_of(run, first);
    for (Index query = first; query < end;) {
      const Index left = ceil_div(end - query, kLanes), vecs = left == kVecs + 1 ? 2 : std::min<Index>(left, kVecs);
      const Index stop = std::min(query + vecs * kLanes, end);
      vecs == 1   ? attend<1>(run, head, query, stop)
      : vecs == 2 ? attend<2>(run, head, query, stop)
                  : attend<kVecs>(run, head, query, stop);
      query = stop;
    }
  }

 private:
  static constexpr int kVecs = 3, kRows = kRegisters / 4;

  // sums[row] += lanes[i] * scalars[row * row_gap + i * step], in the order of i.
  template <int Rows, int Vecs>
  static INLINE void accumulate(Vec (&sums)[Rows][Vecs], const Vec (*lanes)[Vecs], Index count, const float* scalars,
                                Index row_gap, Index step) {
    if (count <= 0) __builtin_unreachable();
    for (Index i = 0; i < count; i++, scalars += step) {
      UNROLL for (int row = 0; row < Rows; row++) {
        const Vec scalar = splat(scalars[row * row_gap]);
        UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = fused(lanes[i][v], scalar, sums[row][v]);
      }
    }
  }

  // What each score gains, by distance: entry i is for a key that is `farthest - i` rows after its query.
  void list_gains(Index head, Index farthest, Index count, float* gains) const {
    for (Index i = 0; i < count; i++) {
      const Index ahead = farthest - i;
      const float gain =
          bias_.data ? bias_[head][std::clamp<Index>(bias_.columns / 2 + ahead, 0, bias_.columns - 1)] : 0;
      gains[i] = std::abs(ahead) > reach_ ? -kInfinity : gain;
    }
  }

  // A head's part of a row is too short for the processor to foresee. So a task asks for its own outputs, and for the
  // inputs of the next head, which is its thread's next task.
  INLINE void prefetch_row(Index row, Index head, Index next_kv) const {
    const Index dim = heads_.dim;
    const float *query = qkv_[row] + (head + 1) * dim, *key = qkv_[row] + (heads_.query + next_kv) * dim;
    for (Index d = 0; d < dim; d += 16) {
      __builtin_prefetch(out_[row] + head * dim + d, 1);
      __builtin_prefetch(query + d, 0, 2);
      __builtin_prefetch(key + d, 0, 2);
      __builtin_prefetch(key + heads_.kv * dim + d, 0, 2);
    }
  }

  // Queries `first` to `end` of a run, which fill Vecs vectors.
  template <int Vecs>
  void attend(Index run, Index head, Index first, Index end) const {
    const Index dim = heads_.dim, stride = qkv_.stride, start = runs_.starts[run];
    const float* keys = qkv_[start] + (heads_.query + heads_.kv_head(head)) * dim;
    const float* values = keys + heads_.kv * dim;
    Vec queries[kMaxHeadDim][Vecs], totals[kMaxHeadDim][Vecs], scores[kKeyBlock][Vecs], peaks[Vecs], masses[Vecs];
    for (int v = 0; v < Vecs; v++) {
      peaks[v] = splat(kNoScore), masses[v] = Vec{};
      for (Index d = 0; d < dim; d += kLanes) {
        Vec square[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; lane++) {
          const float* query = qkv_[start + std::min(first + v * kLanes + lane, end - 1)] + head * dim;
          square[lane] = load_up_to(query + d, dim - d);
        }
        interleave(square);
        UNROLL for (int i = 0; i < kLanes; i++) queries[d + i][v] = square[i] * scale_, totals[d + i][v] = Vec{};
      }
    }

    Index fetched = first;
    const Index next_kv = heads_.kv_head(head + 1);
    const Index last_key = std::min(end + reach_, runs_.length(run));
    for (Index key = std::max<Index>(first - reach_, 0), count; key < last_key; key += count) {
      count = std::min(key / kKeyBlock * kKeyBlock + kKeyBlock, last_key) - key;
      const bool adjusted = this->adjusted();
      float gains[kKeyBlock + Vecs * kLanes];
      if (adjusted) list_gains(head, key + count - 1 - first, count + Vecs * kLanes, gains);
      Vec before[Vecs], decays[Vecs];
      UNROLL for (int v = 0; v < Vecs; v++) before[v] = peaks[v];
      by_tiles<kRows>(0, count, [&]<int Rows>(Index at) __attribute__((always_inline)) {
        for (Index i = 0; i < Rows && fetched < end; i++) prefetch_row(start + fetched++, head, next_kv);
        Vec sums[Rows][Vecs] = {};
        accumulate(sums, queries, dim, keys + (key + at) * stride, stride, 1);
        UNROLL for (int row = 0; row < Rows; row++) {
          UNROLL for (int v = 0; v < Vecs; v++) {
            if (adjusted) sums[row][v] += load(gains + count - 1 - (at + row) + v * kLanes);
            peaks[v] = larger(scores[at + row][v] = sums[row][v], peaks[v]);
          }
        }
      });
      UNROLL for (int v = 0; v < Vecs; v++) masses[v] *= decays[v] = softmax_weight(before[v] - peaks[v]);
      for (Index at = 0; at < count; at++) {
        UNROLL for (int v = 0; v < Vecs; v++) masses[v] += scores[at][v] = softmax_weight(scores[at][v] - peaks[v]);
      }
      by_tiles<kRows>(0, dim, [&]<int Rows>(Index d) __attribute__((always_inline)) {
        Vec sums[Rows][Vecs];
        UNROLL for (int row = 0; row < Rows; row++) {
          UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = totals[d + row][v] * decays[v];
        }
        accumulate(sums, scores, count, values + key * stride + d, 1, stride);
        UNROLL for (int row = 0; row < Rows; row++) {
          UNROLL for (int v = 0; v < Vecs; v++) totals[d + row][v] = sums[row][v];
        }
      });
    }

    for (int v = 0; v < Vecs; v++) {
      write(start + first + v * kLanes, start + end, head, masses[v], [&](Index d) { return totals[d][v]; });
    }
  }
};
