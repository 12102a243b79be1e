// The sampling op: each row's settings and history, applied in the order of `kernels/sampling.py`.
#pragma once
#include "batch.h"
#include "logits.h"

struct __attribute__((packed)) Record {
#include "record.inc"  // the build writes it from `proto/sampling.py`
};

// These two read their fields in the order of `layouts.py`.
struct LogitRows {
  Arguments& in;
  Array<int32_t> tokens = in.array<int32_t>(), targets = in.array<int32_t>(), masked = in.array<int32_t>();
  Matrix<int32_t> masks = in.matrix<int32_t>(), records = in.matrix<int32_t>();
  Array<int32_t> bias_starts = in.array<int32_t>(), bias_ids = in.array<int32_t>();
  Array<float> bias_values = in.array<float>();
  Array<int32_t> count = in.array<int32_t>();
};

struct Choices {
  Arguments& in;
  Array<int32_t> ids = in.array<int32_t>();
  Array<float> logprobs = in.array<float>();
  Matrix<int32_t> top_ids = in.matrix<int32_t>();
  Matrix<float> top_logprobs = in.matrix();
};

class Sampler {
 public:
  Sampler(Context& context, Arguments& in)
      : logits_(in.matrix()),
        rows_{in},
        batch_(in),
        slot_tokens_(in.array<int32_t>()),
        last_sampled_(in.array<int32_t>()),
        out_{in},
        vocab_(logits_.columns) {
    rows = Arguments::live(rows_.count,
                           {logits_.tokens, rows_.tokens.size, rows_.targets.size, rows_.masked.size, out_.ids.size,
                            out_.logprobs.size, out_.top_ids.tokens, out_.top_logprobs.tokens});
    check();
    buffers_ = context.take<float>(context.threads * buffer_floats());
  }

  void run(Index row, int thread) const {
    Index token = rows_.tokens[row], sequence = batch_.sequences[token], id = rows_.targets[row];
    Record record = load<Record>(rows_.records[sequence]);
    Logits logits(buffers_ + thread * buffer_floats(), vocab_);
    logits.read(logits_[row]);
    if (id < 0) {
      adjust(logits, record, token);
      if (rows_.masked[row]) logits.allow_only(rows_.masks[rows_.masked[row] - 1]);
      id = choose(logits, record, batch_.positions[token]);
      if (token + 1 == batch_.query_starts[sequence + 1]) last_sampled_[sequence] = id;
      if (record.raw_logprobs) logits.read(logits_[row]);
    }
    logits.log_softmax();
    out_.ids[row] = id, out_.logprobs[row] = all_finite(logits_[row]) ? logits[id] : __builtin_nanf("");
    Index count = logits.top(std::min<Index>(record.top_n, out_.top_ids.columns), out_.top_ids[row]);
    for (Index i = 0; i < out_.top_ids.columns; i++) {
      if (i >= count) out_.top_ids[row][i] = -1;
      out_.top_logprobs[row][i] = i < count ? logits[out_.top_ids[row][i]] : -kInfinity;
    }
  }

  Index rows;

 private:
  static constexpr uint64_t kWatermarkSeed = 15485863;

  Index buffer_floats() const { return Logits::kBuffers * round_up(vocab_, kSumLanes); }

  bool all_finite(const float* row) const {
    return sum_over(vocab_, [&](Index i) { return load_up_to(row + i, vocab_ - i) * 0.0f; }) == 0;
  }

  void check() const {
    Index sequences = batch_.num_sequences;
    batch_.check(slot_tokens_.size / kBlockTokens);
    require(vocab_ > 0 && vocab_ <= 1 << 24, "the vocabulary's size is out of range");
    require(rows_.records.columns * sizeof(int32_t) == sizeof(Record), "the sampling records have the wrong size");
    require(std::min({rows_.records.tokens, last_sampled_.size, rows_.bias_starts.size - 1}) >= sequences,
            "more live sequences than a tensor has");
    require(out_.top_ids.columns == out_.top_logprobs.columns, "the top lists differ in width");
    for (Index row = 0; row < rows; row++) {
      require_index(rows_.tokens[row], batch_.num_tokens, "a logit row follows no token");
      require(rows_.targets[row] < vocab_, "a target is out of range");
      require_index(rows_.masked[row], rows_.masks.tokens + 1, "a mask is missing");
      require(!rows_.masked[row] || rows_.masks.columns * 32 >= vocab_, "a mask is short");
    }
    for (Index s = 0; s < sequences; s++) {
      require(rows_.bias_starts[s] >= 0 &&
                  rows_.bias_starts[s + 1] <= std::min(rows_.bias_ids.size, rows_.bias_values.size),
              "the biases are out of range");
      for (Index i = rows_.bias_starts[s]; i < rows_.bias_starts[s + 1]; i++) {
        require_index(rows_.bias_ids[i], vocab_, "a biased token id is out of range");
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
    for (Index i = rows_.bias_starts[sequence]; i < rows_.bias_starts[sequence + 1]; i++)
      logits[rows_.bias_ids[i]] += rows_.bias_values[i];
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
    if (record.min_p > 0)
      logits.update([&](Vec x, Index) { return exponential(x) >= record.min_p ? x : splat(-kInfinity); });
    if (record.top_k > 0 && record.top_k < vocab_) logits.keep_top_k(record.top_k);
    if (record.top_p < 1) logits.keep_top_p(record.top_p);
    if (record.typical_p < 1) logits.keep_typical(record.typical_p);
    return logits.draw(Noise(record.seed, position));
  }

  Matrix<float> logits_;
  LogitRows rows_;
  Batch batch_;
  Array<int32_t> slot_tokens_, last_sampled_;
  Choices out_;
  Index vocab_;
  float* buffers_;
};

inline Op sample(Context context, Arguments in) {
  Sampler sampler(context, in);
  auto body = [&](Index row, int thread) { sampler.run(row, thread); };
  co_yield Tasks(sampler.rows, body);
}
