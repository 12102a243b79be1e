// The KV cache's layout, and the op that writes to it.
//
// A head's block is its values as [token][dim], then its keys as [dim][token]: in both, a vector runs across outputs.
// Values come first so that a vector read past a row's end stays inside the block.
#pragma once
#include "batch.h"
#include "formats.h"
#include "norms.h"

constexpr int kMaxHeadDim = 512;

struct Heads {
  explicit Heads(Arguments& in)
      : query(in.integer()), kv(in.integer()), dim(in.integer()), group(in.integer()), offset(in.integer()) {
    require(dim > 0 && dim % 2 == 0 && dim <= kMaxHeadDim, "the head size must be even and at most 512");
    require(query > 0 && offset >= 0 && offset < group && ceil_div(query + offset, group) == kv,
            "the query heads do not fit the KV heads");
  }

  Index first_query(Index kv_head) const { return std::clamp<Index>(kv_head * group - offset, 0, query); }

  Index query, kv, dim, group, offset;
};

struct Cache {
  Cache(Arguments& in, const Heads& heads) : kv_heads(heads.kv), half(kBlockTokens * heads.dim) {
    const Argument& tensor = in.contiguous();
    type = tensor.type, data = reinterpret_cast<void*>(tensor.value), num_blocks = tensor.size[0];
    scales = in.array<float>();
    bool scaled = type == Type::E4m3 || type == Type::E5m2;
    require(scaled || type == Type::F16 || type == Type::Bf16 || type == Type::F32, "the cache must hold floats");
    require(tensor.dims == 4 && tensor.size[1] == kv_heads && tensor.size[2] == 2 && tensor.size[3] == half,
            "the cache does not fit the heads");
    require(scales.size == (scaled ? num_blocks * kv_heads * 2 * kBlockTokens : 0), "the cache's scales do not fit");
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

  // Calls `body` with a value of the cache's format.
  template <class Body>
  void with_format(Body body) const {
    if (type == Type::F16) return body(F16());
    if (type == Type::Bf16) return body(Bf16());
    if (type == Type::F32) return body(F32());
    return type == Type::E4m3 ? body(E4m3()) : body(E5m2());
  }

  Index kv_heads, half, num_blocks;
  Type type;
  void* data;
  Array<float> scales;
};

inline void rotate(float* head, const float* angles, Index dim) {
  for (Index i = 0, half = dim / 2; i < half; i += kLanes) {
    Vec a = load_up_to(head + i, half - i), b = load_up_to(head + half + i, half - i);
    Vec cos = load_up_to(angles + i, half - i), sin = load_up_to(angles + half + i, half - i);
    store_up_to(head + i, a * cos - b * sin, half - i);
    store_up_to(head + half + i, b * cos + a * sin, half - i);
  }
}

inline void rotate_interleaved(float* head, const float* angles, Index dim) {
  for (Index i = 0, half = dim / 2; i < half; i++) {
    float a = head[2 * i], b = head[2 * i + 1], cos = angles[i], sin = angles[half + i];
    head[2 * i] = a * cos - b * sin, head[2 * i + 1] = b * cos + a * sin;
  }
}

// Writes a head's vector with the given stride and returns its scale. What is written is always finite.
template <class Format>
float store_head(const float* head, Index dim, typename Format::Stored* to, Index stride) {
  float scale = 1;
  if constexpr (kScaled<Format>) {
    float largest = max_over(dim, [&](Index i) { return magnitude(load_up_to(head + i, dim - i)); });
    scale = std::clamp(largest / Format::kLargest, 1e-30f, 1e30f);
  }
  typename Format::Stored stored[kMaxHeadDim];
  for (Index i = 0; i < dim; i += kLanes) {
    Vec value = load_up_to(head + i, dim - i);
    Format::shrink(stored + i, clamped(kScaled<Format> ? value / scale : value, Format::kLargest));
  }
  if (stride == 1) {
    std::copy_n(stored, dim, to);
  } else {
    for (Index i = 0; i < dim; i++) to[i * stride] = stored[i];
  }
  return scale;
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
  for (Index t = 0; rotary.data && t < batch.num_tokens; t++) {
    require_index(batch.positions[t], rotary.tokens, "a position is beyond the rotary table");
  }
  auto body = [&](Index token, int) {
    for (Index h = 0; h < heads.query + keys; h++) {
      float* head = qkv[token] + h * dim;
      if (norm.weight.data) norm.apply(head, head, dim, h < heads.query ? 0 : dim);
      if (rotary.data)
        (interleaved ? rotate_interleaved : rotate)(head, rotary[batch.positions[token]], rotary.columns);
    }
    Index block = batch.slot(token) / kBlockTokens, at = batch.slot(token) % kBlockTokens;
    cache.with_format([&]<class Format>(Format) {
      for (Index h = 0; h < keys; h++) {
        const float *key = qkv[token] + (heads.query + h) * dim, *value = key + heads.kv * dim;
        float key_scale = store_head<Format>(key, dim, cache.keys<Format>(block, h) + at, kBlockTokens);
        float value_scale = store_head<Format>(value, dim, cache.values<Format>(block, h) + at * dim, 1);
        if (!kScaled<Format>) continue;
        cache.key_scales(block, h)[at] = key_scale;
        cache.value_scales(block, h)[at] = value_scale;
      }
    });
  };
  co_yield Tasks(batch.num_tokens, body).shared_if(batch.num_tokens > 3);
}
