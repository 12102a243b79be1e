// The KV cache's layout, and the op that writes to it.
//
// A head's block is its values as [token][dim], then its keys as [dim][token]: in both, a vector runs across outputs.
// With a `key_run` below the block's length, each run of so many tokens has its keys in that order on its own.
// Values come first so that a vector read past a row's end stays inside the block.
#pragma once
#include "batch.h"
#include "formats.h"
#include "norms.h"
#include "rope.h"

template <class Format>
constexpr bool kScaled = !std::is_same_v<Format, F32>;

inline bool holds_codes(Type cache) {
  const bool codes = cache == Type::I16 || cache == Type::E4m3 || cache == Type::E5m2;
  require(codes || cache == Type::F32, "the cache must hold int16, fp8 or float32");
  return codes;
}

// Calls `body` with a value of the cache's format.
template <class Body>
void with_cache_format(Type cache, Body body) {
  if (cache == Type::I16) return body(I16());
  if (cache == Type::F32) return body(F32());
  return cache == Type::E4m3 ? body(E4m3()) : body(E5m2());
}

INLINE void apply_equalizers(float* x, const float* equalizers, Index size, bool inverse) {
  for (Index i = 0; i < size; i += kLanes) {
    Vec factors = load_up_to(equalizers + i, size - i);
    if (inverse) factors = Vec((254u << 23) - Words(factors));  // exact for powers of two
    store_up_to(x + i, load_up_to(x + i, size - i) * factors, size - i);
  }
}

struct Heads {
  explicit Heads(Arguments& in)
      : query(in.integer()), kv(in.integer()), dim(in.integer()), group(in.integer()), offset(in.integer()) {
    require(dim > 0 && dim % 2 == 0 && dim <= kMaxHeadDim, "the head size must be even and at most 512");
    require(query > 0 && offset >= 0 && offset < group && ceil_div(query + offset, group) == kv,
            "the query heads do not fit the KV heads");
  }

  Index first_query(Index kv_head) const { return std::clamp<Index>(kv_head * group - offset, 0, query); }
  Index kv_head(Index query_head) const { return (query_head + offset) / group; }

  Index query, kv, dim, group, offset;
};

struct Cache {
  Cache(Arguments& in, const Heads& heads) : kv_heads(heads.kv), dim(heads.dim), half(kBlockTokens * heads.dim) {
    const Argument& tensor = in.contiguous();
    type = tensor.type, data = reinterpret_cast<void*>(tensor.value), num_blocks = tensor.size[0];
    scales = in.array<float>(), equalizers = in.array<float>(), key_run = in.integer();
    require(key_run > 0 && kBlockTokens % key_run == 0, "the runs of keys do not tile a block");
    const bool scaled = holds_codes(type);
    require(tensor.dims == 4 && tensor.size[1] == kv_heads && tensor.size[2] == 2 && tensor.size[3] == half,
            "the cache does not fit the heads");
    require(scales.size == (scaled ? num_blocks * kv_heads * 2 * kBlockTokens : 0), "the cache's scales do not fit");
    require(!equalizers.data || equalizers.size == kv_heads * 2 * dim, "the cache's equalizers do not fit");
  }

  template <class Format>
  typename Format::Stored* values(Index block, Index head) const {
    return static_cast<typename Format::Stored*>(data) + (block * kv_heads + head) * 2 * half;
  }
  template <class Format>
  typename Format::Stored* keys(Index block, Index head) const {
    return values<Format>(block, head) + half;
  }
  float* key_scales(Index block, Index head) const { return &scales[(block * kv_heads + head) * 2 * kBlockTokens]; }
  float* value_scales(Index block, Index head) const { return key_scales(block, head) + kBlockTokens; }
  INLINE void prefetch_scales(Index block, Index head) const {
    __builtin_prefetch(key_scales(block, head)), __builtin_prefetch(value_scales(block, head));
  }

  // Multiplies a vector by the equalizers of a head's keys (0) or values (1), or divides it.
  INLINE void equalize(float* x, Index head, Index part, bool inverse) const {
    if (equalizers.data) apply_equalizers(x, &equalizers[(head * 2 + part) * dim], dim, inverse);
  }

  // A cache of this format for one head, in `memory`: a float for each of its scales and then for each of its numbers.
  Cache one_head(float* memory, Index blocks) const {
    Cache small = *this;
    small.kv_heads = 1, small.num_blocks = blocks, small.key_run = kBlockTokens;
    small.scales = {memory, blocks * 2 * kBlockTokens}, small.data = memory + small.scales.size;
    return small;
  }

  template <class Body>
  void with_format(Body body) const {
    with_cache_format(type, body);
  }

  Index kv_heads, dim, half, num_blocks, key_run;
  Type type;
  void* data;
  Array<float> scales, equalizers;
};

// The largest magnitude, with infinity for a NaN.
INLINE float head_peak(const float* head, Index dim) {
  return max_over(dim, [&](Index i) { return smaller(magnitude(load_up_to(head + i, dim - i)), splat(kInfinity)); });
}

// The share by which the least-squares scale of these numbers, once rounded, exceeds 1. See `layouts.KvCache`.
INLINE float scale_correction(const float* exact, Index dim) {
  auto code = [=](Index i) { return nearest_whole(load(exact + i)); };
  return sum_over(dim, [=](Index i) { return (load(exact + i) - code(i)) * code(i); }) /
         sum_over(dim, [=](Index i) { return code(i) * code(i); });
}

// Writes a head's finite vector with the given stride and returns its scale.
template <class Format>
float store_head(const float* head, Index dim, float peak, typename Format::Stored* to, Index stride) {
  float scale = 1;
  // The least subnormal rounds a tiny scale up, so that no code is cut off, and is lost on any other.
  if constexpr (kScaled<Format>) scale = peak ? peak / Format::kLargest + 0x1p-149f : 1;
  typename Format::Stored stored[kMaxHeadDim];
  alignas(64) float exact[kMaxHeadDim];
  if (dim <= 0) __builtin_unreachable();
  for (Index i = 0; i < round_up(dim, kSumLanes); i += kLanes) {
    Vec value = load_up_to(head + i, dim - i);
    if constexpr (kScaled<Format>) value = clamped(value / scale, Format::kLargest);
    Format::shrink(stored + i, value), store(exact + i, value);
  }
  if (std::is_same_v<Format, I16> && peak) scale += scale * scale_correction(exact, dim);
  if (stride == 1) {
    std::copy_n(stored, dim, to);
  } else {
    for (Index i = 0; i < dim; i += 2) to[i * stride] = stored[i], to[(i + 1) * stride] = stored[i + 1];
  }
  return scale;
}

// A pair that is not finite becomes a NaN key and a value of zero: see `Ops.rope_and_store`.
template <class Format>
void store_pair(const Cache& cache, Index slot, Index head, float* key, float* value) {
  const Index block = slot / kBlockTokens, at = slot % kBlockTokens, dim = cache.dim;
  cache.equalize(key, head, 0, false), cache.equalize(value, head, 1, false);
  float key_peak = head_peak(key, dim), value_peak = head_peak(value, dim);
  const bool finite = key_peak < kInfinity && value_peak < kInfinity;
  if (!finite) std::fill_n(key, dim, 0), std::fill_n(value, dim, 0), key_peak = value_peak = 0;
  const Index in_run = at & (cache.key_run - 1);
  auto* keys = cache.keys<Format>(block, head) + (at - in_run) * dim + in_run;
  float key_scale = store_head<Format>(key, dim, key_peak, keys, cache.key_run);
  float value_scale = store_head<Format>(value, dim, value_peak, cache.values<Format>(block, head) + at * dim, 1);
  if constexpr (kScaled<Format>) {
    cache.key_scales(block, head)[at] = finite ? key_scale : kNan;
    cache.value_scales(block, head)[at] = value_scale;
  } else if (!finite) {
    *keys = kNan;
  }
}

inline Op rope_and_store(Context, Arguments in) {
  Matrix qkv = in.matrix(), rotary = in.skip_none() ? Matrix<float>{} : in.matrix();
  Heads heads(in);
  Batch batch(in);
  Cache cache(in, heads);
  Norm norm{.kind = Norm::Kind::Rms, .eps = 0, .weight = in.array<float>(), .bias = {}};
  norm.eps = in.real();
  bool interleaved = in.integer(), stores = in.integer();
  Index dim = heads.dim, keys = stores ? heads.kv : 0;
  batch.check(cache.num_blocks);
  require(qkv.tokens >= batch.num_tokens && qkv.columns == (heads.query + 2 * keys) * dim && rotary.columns <= dim,
          "the matrices do not fit the heads");
  require(!norm.weight.data || norm.weight.size == 2 * dim, "the norm weights do not fit the heads");
  const Angles angles(in, rotary, batch.positions, batch.num_tokens);
  auto body = [&, pairs = rotary.columns / 2](Index token, int) {
    float room[kMaxHeadDim];
    const float* own = rotary.data ? angles.of(token, room) : nullptr;
    for (Index h = 0; h < heads.query + keys; h++) {
      float* head = qkv[token] + h * dim;
      if (norm.weight.data) norm.apply(head, head, dim, h < heads.query ? 0 : dim);
      if (own) (interleaved ? rotate_interleaved : rotate)(head, own, own + pairs, pairs);
      if (h < heads.query) cache.equalize(head, heads.kv_head(h), 0, true);
    }
    cache.with_format([&]<class Format>(Format) {
      for (Index h = 0; h < keys; h++) {
        float* key = qkv[token] + (heads.query + h) * dim;
        store_pair<Format>(cache, batch.slot(token), h, key, key + heads.kv * dim);
      }
    });
  };
  co_yield Tasks(batch.num_tokens, body).shared_if(batch.num_tokens > 3);
}
