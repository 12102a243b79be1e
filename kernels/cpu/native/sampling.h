// The sampling op: each row's settings and history, applied in the order of `kernels/sampling.py`.
#pragma once
#include "batch.h"
#include "logits.h"

struct __attribute__((packed)) Record {
  uint64_t seed;
  float temperature;
  int32_t top_k;
  float top_p, typical_p, repetition_penalty, frequency_penalty, count_penalty, presence_penalty;
  float watermark_gamma, watermark_delta;
  int32_t top_n, raw_logprobs, prompt_length;
};

class Sampler {
 public:
  Sampler(Context& context, Arguments& in) : batch_(in) {
    logits_ = in.matrix(), vocab_ = logits_.columns;
    for (auto* array : {&slot_tokens_, &last_sampled_, &tokens_, &targets_, &masked_, &bias_starts_, &bias_ids_}) {
      *array = in.array<int32_t>();
    }
    bias_values_ = in.array<float>(), masks_ = in.matrix<int32_t>(), records_ = in.matrix<int32_t>();
    ids_ = in.array<int32_t>(), logprobs_ = in.array<float>();
    top_ids_ = in.matrix<int32_t>(), top_logprobs_ = in.matrix();
    rows = in.live({logits_.tokens, tokens_.size, targets_.size, masked_.size, ids_.size, logprobs_.size,
                    top_ids_.tokens, top_logprobs_.tokens});
    check();
    buffers_ = context.take<float>(context.threads * buffer_floats());
  }

  void run(Index row, int thread) const {
    Index token = tokens_[row], sequence = batch_.sequences[token], id = targets_[row];
    Record record = load<Record>(records_[sequence]);
    Logits logits(buffers_ + thread * buffer_floats(), vocab_);
    logits.read(logits_[row]);
    if (id < 0) {
      adjust(logits, record, token);
      if (masked_[row]) logits.allow_only(masks_[row]);
      id = choose(logits, record, batch_.positions[token]);
      if (token + 1 == batch_.query_starts[sequence + 1]) last_sampled_[sequence] = id;
      if (record.raw_logprobs) logits.read(logits_[row]);
    }
    logits.log_softmax();
    ids_[row] = id, logprobs_[row] = logits[id];
    Index count = logits.top(std::min<Index>(record.top_n, top_ids_.columns), top_ids_[row]);
    for (Index i = 0; i < top_ids_.columns; i++) {
      if (i >= count) top_ids_[row][i] = -1;
      top_logprobs_[row][i] = i < count ? logits[top_ids_[row][i]] : -kInfinity;
    }
  }

  Index rows;

 private:
  static constexpr uint64_t kWatermarkSeed = 15485863;

  Index buffer_floats() const { return Logits::kBuffers * round_up(vocab_, kSumLanes); }

  void check() const {
    Index sequences = batch_.num_sequences;
    batch_.check(slot_tokens_.size / kBlockTokens);
    require(vocab_ > 0 && vocab_ <= 1 << 24, "the vocabulary's size is out of range");
    require(records_.columns * sizeof(int32_t) == sizeof(Record), "the sampling records have the wrong size");
    require(std::min({records_.tokens, last_sampled_.size, bias_starts_.size - 1}) >= sequences,
            "more live sequences than a tensor has");
    require(top_ids_.columns == top_logprobs_.columns, "the top lists differ in width");
    for (Index row = 0; row < rows; row++) {
      require_index(tokens_[row], batch_.num_tokens, "a logit row follows no token");
      require(targets_[row] < vocab_, "a target is out of range");
      require(!masked_[row] || (row < masks_.tokens && masks_.columns * 32 >= vocab_), "a mask is missing or short");
    }
    for (Index s = 0; s < sequences; s++) {
      require(bias_starts_[s] >= 0 && bias_starts_[s + 1] <= std::min(bias_ids_.size, bias_values_.size),
              "the biases are out of range");
      for (Index i = bias_starts_[s]; i < bias_starts_[s + 1]; i++) {
        require_index(bias_ids_[i], vocab_, "a biased token id is out of range");
      }
    }
  }

  void adjust(Logits& logits, const Record& record, Index token) const {
    Index sequence = batch_.sequences[token];
    if (record.watermark_delta != 0) {
      Noise noise(kWatermarkSeed, batch_.token_ids[token]);
      float gamma = record.watermark_gamma, delta = record.watermark_delta;
      logits.update([&](Vec x, Index i) { return noise.uniform(i) < gamma ? x + delta : x; });
    }
    if (record.repetition_penalty != 1 || record.frequency_penalty != 0 || record.count_penalty != 0 ||
        record.presence_penalty != 0) {
      penalize(logits, record, sequence, batch_.positions[token] + 1);
    }
    for (Index i = bias_starts_[sequence]; i < bias_starts_[sequence + 1]; i++) logits[bias_ids_[i]] += bias_values_[i];
    logits.bound();
  }

  void penalize(Logits& logits, const Record& record, Index sequence, Index length) const {
    // Calls `change(logit, count)` once for each id seen from position `first` on.
    auto for_each_seen = [&, counts = logits.spare()](Index first, auto change) {
      auto walk = [&](auto visit) {
        for (Index position = std::max<Index>(first, 0); position < length; position++) {
          Index id = slot_tokens_[batch_.slot(sequence, position)];
          if (id >= 0 && id < vocab_) visit(id);
        }
      };
      walk([&](Index id) { counts[id] = 0; });
      walk([&](Index id) { counts[id]++; });
      walk([&](Index id) {
        if (counts[id]) change(logits[id], float(std::exchange(counts[id], 0)));
      });
    };
    for_each_seen(0, [&](float& logit, float count) {
      logit = logit < 0 ? logit * record.repetition_penalty : logit / record.repetition_penalty;
      logit -= record.frequency_penalty * count / float(length);
    });
    for_each_seen(record.prompt_length,
                  [&](float& logit, float count) { logit -= record.count_penalty * count + record.presence_penalty; });
  }

  Index choose(Logits& logits, const Record& record, Index position) const {
    if (record.temperature == 0) return logits.argmax();
    logits.apply_temperature(record.temperature);
    if (record.top_k > 0 && record.top_k < vocab_) logits.keep_top_k(record.top_k);
    if (record.top_p < 1) logits.keep_top_p(record.top_p);
    if (record.typical_p < 1) logits.keep_typical(record.typical_p);
    return logits.draw(Noise(record.seed, position));
  }

  Batch batch_;
  Index vocab_;
  Matrix<float> logits_, top_logprobs_;
  Matrix<int32_t> masks_, records_, top_ids_;
  Array<int32_t> slot_tokens_, last_sampled_, tokens_, targets_, masked_, bias_starts_, bias_ids_, ids_;
  Array<float> bias_values_, logprobs_;
  float* buffers_;
};

inline Op sample(Context context, Arguments in) {
  Sampler sampler(context, in);
  auto body = [&](Index row, int thread) { sampler.run(row, thread); };
  co_yield Tasks(sampler.rows, body);
}
