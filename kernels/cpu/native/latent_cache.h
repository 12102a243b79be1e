// The latent cache's layout, and the op that writes to it.
//
// A block is its tokens' rope dimensions, then their latents, each as [token][dim]. In that order, a vector read past a
// row's end stays inside the block.
#pragma once
#include "cache.h"
#include "quantize.h"

constexpr int kMaxRopeDim = 64;

struct LatentHeads {
  explicit LatentHeads(Arguments& in)
      : query(in.integer()), latent(in.integer()), plain(in.integer()), rope(in.integer()) {
    require(latent > 0 && latent % kSumLanes == 0 && latent <= kMaxHeadDim,
            "the latent size must be a multiple of 16, and at most 512");
    require(rope > 0 && rope % 2 == 0 && rope <= kMaxRopeDim, "the rope size must be even and at most 64");
    require(query > 0 && plain >= 0, "a head's sizes must be positive");
  }

  Index dim() const { return plain + rope; }
  Index row() const { return latent + rope; }

  Index query, latent, plain, rope;
};

struct LatentCache {
  enum Part { kLatent, kRope };

  LatentCache(Arguments& in, const LatentHeads& heads) : heads(heads) {
    const Argument& tensor = in.contiguous();
    type = tensor.type, data = reinterpret_cast<void*>(tensor.value), num_blocks = tensor.size[0];
    scales = in.array<float>(), equalizers = in.array<float>();
    require(tensor.dims == 2 && tensor.size[1] == kBlockTokens * heads.row(), "the cache does not fit the heads");
    require(scales.size == (holds_codes(type) ? num_blocks * 2 * kBlockTokens : 0), "the cache's scales do not fit");
    require(!equalizers.data || equalizers.size == heads.rope, "the cache's equalizers do not fit");
  }

  template <class Format>
  typename Format::Stored* at(Index slot, Part part) const {
    const Index token = size_t(slot) % kBlockTokens;
    return static_cast<typename Format::Stored*>(data) + (slot - token) * heads.row() +
           (part == kRope ? token * heads.rope : kBlockTokens * heads.rope + token * heads.latent);
  }
  float& scale(Index slot, Part part) const {
    return scales[(size_t(slot) / kBlockTokens * 2 + part) * kBlockTokens + size_t(slot) % kBlockTokens];
  }

  LatentHeads heads;
  Type type;
  void* data;
  Index num_blocks;
  Array<float> scales, equalizers;
};

// Writes a finite vector, which has zeros up to a multiple of 16, and returns its scale. int16 codes are multiplied as
// they are, so no span of them may be longer than `Int16` allows.
template <class Format>
float store_part(const float* part, Index size, float peak, typename Format::Stored* to) {
  if constexpr (std::is_same_v<Format, I16>) {
    const Index padded = round_up(size, Int16::kStep);
    float scale = 0;
    for (Index first = 0; first < padded; first += Int16::kSpan) {
      scale = std::max(scale, finest_scaling<Int16>(part + first, std::min<Index>(Int16::kSpan, padded - first)).scale);
    }
    int16_t codes[kMaxHeadDim];
    write_codes(part, padded, {1 / scale, 1, scale}, codes);
    std::copy_n(codes, size, to);
    return scale;
  } else {
    return store_head<Format>(part, size, peak, to, 1);
  }
}

// A row that is not finite becomes zeros whose scores are NaN: see `Ops.rope_and_store`.
template <class Format>
void store_row(const LatentCache& cache, Index slot, float* latent, float* rope) {
  const LatentHeads& heads = cache.heads;
  float latent_peak = head_peak(latent, heads.latent), rope_peak = head_peak(rope, heads.rope);
  const bool finite = latent_peak < kInfinity && rope_peak < kInfinity;
  if (!finite) std::fill_n(latent, heads.latent, 0), std::fill_n(rope, heads.rope, 0), latent_peak = rope_peak = 0;
  auto* turned = cache.at<Format>(slot, cache.kRope);
  float latent_scale = store_part<Format>(latent, heads.latent, latent_peak, cache.at<Format>(slot, cache.kLatent));
  float rope_scale = store_part<Format>(rope, heads.rope, rope_peak, turned);
  if constexpr (kScaled<Format>) {
    cache.scale(slot, cache.kLatent) = latent_scale, cache.scale(slot, cache.kRope) = finite ? rope_scale : kNan;
  } else if (!finite) {
    *turned = kNan;
  }
}

inline Op store_latent(Context, Arguments in) {
  Matrix q = in.matrix(), kv = in.matrix();
  Norm norm{.kind = Norm::Kind::Rms, .eps = 0, .weight = in.array<float>(), .bias = {}};
  norm.eps = in.real();
  Matrix rotary = in.matrix();
  LatentHeads heads(in);
  Batch batch(in);
  LatentCache cache(in, heads);
  auto turn = in.integer() ? rotate_interleaved : rotate;
  batch.check(cache.num_blocks);
  require(std::min(q.tokens, kv.tokens) >= batch.num_tokens, "more live rows than a tensor has");
  require(q.columns == heads.query * heads.dim() && kv.columns == heads.row() && rotary.columns == heads.rope &&
              norm.weight.size == heads.latent,
          "the matrices do not fit the heads");
  for (Index token = 0; token < batch.num_tokens; token++) {
    require_index(batch.positions[token], rotary.tokens, "a position is beyond the rotary table");
  }
  auto body = [&, pairs = heads.rope / 2](Index token, int) {
    const float* angles = rotary[batch.positions[token]];
    auto prepare = [&](float* x, bool query) {
      turn(x, angles, angles + pairs, pairs);
      if (cache.equalizers.data) apply_equalizers(x, cache.equalizers.data, heads.rope, query);
    };
    for (Index h = 0; h < heads.query; h++) prepare(q[token] + h * heads.dim() + heads.plain, true);
    float rope[kMaxRopeDim] = {};
    std::copy_n(kv[token] + heads.latent, heads.rope, rope);
    prepare(rope, false);
    norm.apply(kv[token], kv[token], heads.latent);
    with_cache_format(cache.type,
                      [&]<class Format>(Format) { store_row<Format>(cache, batch.slot(token), kv[token], rope); });
  };
  co_yield Tasks(batch.num_tokens, body).shared_if(batch.num_tokens > 7);
}
