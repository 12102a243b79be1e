// Bidirectional attention whose two products are exact sums of int16 codes, at twice the rate of float32 on x86.
//
// A query and a key each get codes and a scale as a span of `kernels/integer.py` does. Within a block of keys, a
// query's weights are whole numbers up to 2^kWeightBits, which its best key there gets, and each channel of the values
// has a scale. Blocks are folded in order, in float32.
#pragma once
#include "bidirectional_task.h"
#include "quantize.h"

class IntegerBidirectional : public BidirectionalTasks {
 public:
  IntegerBidirectional(Context& context, const BidirectionalCall& call)
      : BidirectionalTasks(context, call, kPieceRows) {}

  // Each block is quantized once for all of the piece's queries, so nothing needs scratch memory.
  void attend(Index task) const {
    const auto [run, first] = pieces_[task / heads_.query];
    const Index head = task % heads_.query, start = runs_.starts[run], stop = runs_.starts[run + 1];
    const Index begin = start + first, end = start + end_of(run, first), vecs = ceil_div(end - begin, kLanes);
    const Index dim = heads_.dim, key_column = (heads_.query + heads_.kv_head(head)) * dim;
    Queries queries[kPieceRows / kLanes];
    Block block;
    for (Index v = 0; v < vecs; v++) read_queries(begin + v * kLanes, end, head, queries[v]);
    for (Index key = start; key < stop; key += kKeyBlock) {
      read_block(key, std::min(kKeyBlock, stop - key), key_column, block);
      Index fetched = key + kKeyBlock;
      const Index last = std::min(fetched + kKeyBlock, stop);
      auto fetch = [&]() __attribute__((always_inline)) {
        if (fetched >= last) return;
        prefetch(qkv_[fetched] + key_column), prefetch(qkv_[fetched++] + key_column + heads_.kv * dim);
      };
      by_tiles<kVecs>(0, vecs, [&]<int Vecs>(Index v) { fold<Vecs>(block, queries + v, fetch); });
    }
    for (Index v = 0; v < vecs; v++) {
      write(begin + v * kLanes, end, head, queries[v].mass, [&](Index d) { return queries[v].totals[d]; });
    }
  }

 private:
  static constexpr Index kPieceRows = 528;
  static constexpr int kVecs = kRegisters == 32 ? 3 : 2, kRows = kRegisters == 32 ? 8 : 6;
  static constexpr int kWeightBits = 14;
  // What the magnitudes of a channel's codes may add up to. Rounding adds 32 at most, so a sum stays under 2^31.
  static constexpr float kValueBudget = (1 << (31 - kWeightBits)) - 64;

  // One in each lane.
  struct Queries {
    Vec scale, peak, mass;
    ShortGroups codes[kMaxIntegerDim / kShortGroup];
    Vec totals[kMaxIntegerDim];
  };

  struct alignas(64) Block {
    int16_t keys[kKeyBlock * kMaxIntegerDim];    // [key][channel]
    int16_t values[kKeyBlock * kMaxIntegerDim];  // [group of keys][channel][key]
    float key_scales[kKeyBlock], value_scales[kMaxIntegerDim];
    Index count;
  };

  Index padded_dim() const { return round_up(heads_.dim, Int16::kStep); }

  INLINE void prefetch(const float* head) const {
    for (Index d = 0; d < heads_.dim; d += 16) __builtin_prefetch(head + d, 0, 2);
  }

  // Up to kLanes heads, a row apart. Each stage takes every head in turn, so that their long chains overlap.
  void quantize(const float* heads, Index count, int16_t* codes, float* scales) const {
    // The commonest size is a constant, which unrolls its loops.
    heads_.dim == 64 ? quantize(heads, count, 64, codes, scales) : quantize(heads, count, heads_.dim, codes, scales);
  }

  INLINE void quantize(const float* heads, Index count, Index dim, int16_t* codes, float* scales) const {
    const Index size = round_up(dim, Int16::kStep);
    alignas(64) float spans[kLanes][kMaxIntegerDim];
    float peaks[kLanes];
    Scaling scalings[kLanes];
    for (Index i = 0; i < count; i++, heads += qkv_.stride) {
      for (Index d = 0; d < size; d += kLanes) store(spans[i] + d, load_up_to(heads + d, dim - d));
      peaks[i] = peak_of(spans[i], size);
    }
    for (Index i = 0; i < count; i++) scalings[i] = scaling_of<Int16>(spans[i], size, peaks[i]);
    for (Index i = 0; i < count; i++) {
      write_codes(spans[i], size, scalings[i], codes + i * size);
      scales[i] = scalings[i].scale;
    }
  }

  void read_queries(Index row, Index end, Index head, Queries& queries) const {
    const Index dim = heads_.dim, size = padded_dim(), count = std::min<Index>(kLanes, end - row);
    int16_t codes[kLanes * kMaxIntegerDim];
    float scales[kLanes] = {};
    for (Index next = row + kLanes; next < std::min(row + 2 * kLanes, end); next++) prefetch(qkv_[next] + head * dim);
    quantize(qkv_[row] + head * dim, count, codes, scales);
    std::fill(codes + count * size, codes + kLanes * size, 0);
    for (Index d = 0; d < dim; d += kShortGroup) {
      int16_t* to = reinterpret_cast<int16_t*>(&queries.codes[d / kShortGroup]);
      UNROLL for (int lane = 0; lane < kLanes; lane++) {
        std::memcpy(to + lane * kShortGroup, codes + lane * size + d, kShortGroup * sizeof(int16_t));
      }
    }
    queries.scale = load(scales) * scale_, queries.peak = splat(kNoScore), queries.mass = Vec{};
    std::fill_n(queries.totals, size, Vec{});
  }

  void read_block(Index row, Index count, Index key_column, Block& block) const {
    const Index dim = heads_.dim, size = padded_dim(), stride = qkv_.stride;
    block.count = count;
    for (Index i = 0; i < count; i += kLanes) {
      quantize(qkv_[row + i] + key_column, std::min<Index>(kLanes, count - i), block.keys + i * size,
               block.key_scales + i);
    }
    // A weight's code cannot be NaN, so the values' scales carry that of a key to the outputs.
    const float spoiled = sum_over(count, [&](Index i) { return load_up_to(block.key_scales + i, count - i) * 0.0f; });
    for (Index d = 0; d < dim; d += kLanes) {
      const float* from = qkv_[row] + key_column + heads_.kv * dim + d;
      Vec values[kKeyBlock + 1], peak{}, total{};
      for (Index i = 0; i < count; i++) {
        const Vec size = magnitude(values[i] = load_up_to(from + i * stride, dim - d));
        peak = larger(size, peak), total += size;
      }
      values[count] = Vec{};
      const Vec scale = larger(larger(splat(kLeastPeak), peak) / 32767.0f, total / kValueBudget),
                inverse = 1.0f / scale;
      store(block.value_scales + d, scale + spoiled);
      for (Index i = 0; i < count; i += kShortGroup) {
        Words codes[kShortGroup];
        UNROLL for (int j = 0; j < kShortGroup; j++) codes[j] = rounded(values[i + j] * inverse);
        store(block.values + i * size + d * kShortGroup, grouped(codes));
      }
    }
  }

  // 2^x within 3e-6 of itself, for x up to kWeightBits. What would round to zero may be anything else that does. Each
  // stage takes every vector in turn, since the processor does not look far enough ahead to overlap whole chains.
  template <int Count>
  static INLINE void powers_of_two(Vec (&x)[Count]) {
    Words wholes[Count];
    Vec rests[Count];
    // Of two negative floats, the one further from zero has the larger word, and a positive one has less than either.
    const Words least = Words(splat(-2.0f));
    UNROLL for (int i = 0; i < Count; i++) x[i] = Vec(Words(x[i]) < least ? Words(x[i]) : least);
    UNROLL for (int i = 0; i < Count; i++) wholes[i] = rounded(x[i]);
    UNROLL for (int i = 0; i < Count; i++) rests[i] = Vec(wholes[i]) - 0x1.8p23f;
    UNROLL for (int i = 0; i < Count; i++) rests[i] = x[i] - rests[i], x[i] = splat(0.00958285345f);
    UNROLL for (float term : {0.0559064276f, 0.240240986f, 0.693124193f, 1.0f}) {
      UNROLL for (int i = 0; i < Count; i++) x[i] = fused(x[i], rests[i], splat(term));
    }
    UNROLL for (int i = 0; i < Count; i++) x[i] = Vec(Words(x[i]) + (wholes[i] << 23));
  }

  // sums[row][v] += lanes(v)[i] . scalars[row * row_gap + i * step], for `count` groups.
  template <int Rows, int Vecs, class Lanes>
  static INLINE void accumulate(Ints (&sums)[Rows][Vecs], Lanes lanes, Index count, const int16_t* scalars,
                                Index row_gap, Index step) {
    if (count <= 0) __builtin_unreachable();
    for (Index i = 0; i < count; i++, scalars += step) {
      ShortGroups groups[Vecs];
      UNROLL for (int v = 0; v < Vecs; v++) groups[v] = lanes(v)[i];
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] =
            dot_shorts(sums[row][v], groups[v], scalars + row * row_gap);
      }
    }
  }

  // Adds a block to the sums of Vecs vectors of queries. `fetch()` asks for a row of the next one.
  template <int Vecs, class Fetch>
  __attribute__((noinline)) void fold(const Block& block, Queries* queries, Fetch& fetch) const {
    const Index dim = heads_.dim, size = padded_dim(), count = block.count, groups = ceil_div(count, kShortGroup);
    Vec scores[kKeyBlock + 1][Vecs], best[Vecs];  // both still lack the queries' scales
    UNROLL for (int v = 0; v < Vecs; v++) best[v] = scores[count][v] = splat(-kInfinity);
    by_tiles<kRows>(0, count, [&]<int Rows>(Index at) __attribute__((always_inline)) {
      fetch();
      Ints sums[Rows][Vecs] = {};
      accumulate(
          sums, [&](int v) { return queries[v].codes; }, dim / kShortGroup, block.keys + at * size, size, kShortGroup);
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
          scores[at + row][v] = __builtin_convertvector(sums[row][v], Vec) * block.key_scales[at + row];
          best[v] = larger(scores[at + row][v], best[v]);
        }
      }
    });

    ShortGroups weights[Vecs][kKeyBlock / kShortGroup];
    Words masses[Vecs] = {};
    Vec rates[Vecs], decays[Vecs], shares[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) rates[v] = queries[v].scale * 1.44269504f;
    for (Index group = 0; group < groups; group++) {
      Vec powers[kShortGroup * Vecs];
      UNROLL for (int i = 0; i < kShortGroup * Vecs; i++) {
        const Vec gap = scores[group * kShortGroup + i / Vecs][i % Vecs] - best[i % Vecs];
        powers[i] = fused(gap, rates[i % Vecs], splat(kWeightBits));
      }
      powers_of_two(powers);
      UNROLL for (int v = 0; v < Vecs; v++) {
        Words codes[kShortGroup];
        UNROLL for (int j = 0; j < kShortGroup; j++) masses[v] += codes[j] = rounded(powers[j * Vecs + v]);
        store(&weights[v][group], grouped(codes));
      }
    }
    UNROLL for (int v = 0; v < Vecs; v++) {
      Queries& own = queries[v];
      const Vec score = best[v] * own.scale, peak = larger(score, own.peak);
      const Vec mass = __builtin_convertvector(Ints(masses[v] & 0x3fffff), Vec);  // less the rounder's bits
      decays[v] = softmax_weight(own.peak - peak), shares[v] = softmax_weight(score - peak);
      own.peak = peak, own.mass = fused(mass, shares[v], own.mass * decays[v]);
    }

    by_tiles<kRows>(0, dim, [&]<int Rows>(Index d) __attribute__((always_inline)) {
      Ints sums[Rows][Vecs] = {};
      accumulate(
          sums, [&](int v) { return weights[v]; }, groups, block.values + d * kShortGroup, kShortGroup,
          size * kShortGroup);
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
          Vec& total = queries[v].totals[d + row];
          total = fused(__builtin_convertvector(sums[row][v], Vec) * block.value_scales[d + row], shares[v],
                        total * decays[v]);
        }
      }
    });
  }
};
