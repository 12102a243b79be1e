// A step's tokens and block tables, as `layouts.Batch` describes them.
#pragma once
#include "op.h"

constexpr int kBlockTokens = 16;

struct Batch {
  explicit Batch(Arguments& in)
      : token_ids(in.array<int32_t>()),
        positions(in.array<int32_t>()),
        sequences(in.array<int32_t>()),
        tables(in.array<int32_t>()),
        table_starts(in.array<int32_t>()),
        query_starts(in.array<int32_t>()),
        num_tokens(in.live({token_ids.size, positions.size, sequences.size})),
        num_sequences(in.live({query_starts.size - 1, table_starts.size})) {}

  void check_runs() const {
    require(query_starts[0] == 0 && query_starts[num_sequences] == num_tokens, "the sequences do not span the tokens");
    for (Index s = 0; s < num_sequences; s++)
      require(query_starts[s] < query_starts[s + 1], "a sequence has no tokens");
  }

  // After this, every slot up to each sequence's last token lies within `num_blocks` blocks.
  void check(Index num_blocks) const {
    check_runs();
    for (Index s = 0; s < num_sequences; s++) {
      Index first = query_starts[s], end = query_starts[s + 1];
      require_index(table_starts[s], tables.size, "a block table is out of range");
      for (Index t = first; t < end; t++) {
        require_index(positions[t], (tables.size - table_starts[s]) * kBlockTokens,
                      "a position is beyond the block table");
        require(sequences[t] == s && positions[t] == positions[first] + (t - first), "a sequence is not consecutive");
      }
      for (Index i = 0; i <= positions[end - 1] / kBlockTokens; i++) {
        require_index(table(s)[i], num_blocks, "a block id is out of range");
      }
    }
  }

  const int32_t* table(Index sequence) const { return &tables[table_starts[sequence]]; }
  Index slot(Index sequence, Index position) const {
    return Index(table(sequence)[position / kBlockTokens]) * kBlockTokens + position % kBlockTokens;
  }
  Index slot(Index token) const { return slot(sequences[token], positions[token]); }

  Array<int32_t> token_ids, positions, sequences, tables, table_starts, query_starts;
  Index num_tokens, num_sequences;
};

inline Op load_tokens(Context, Arguments in) {
  Batch batch(in);
  Array<int32_t> last_sampled = in.array<int32_t>(), slot_tokens = in.array<int32_t>();
  batch.check(slot_tokens.size / kBlockTokens);
  for (Index t = 0; t < batch.num_tokens; t++) {
    int32_t& id = batch.token_ids[t];
    if (id < 0) {
      require_index(-1 - id, last_sampled.size, "a placeholder names no sequence");
      id = last_sampled[-1 - id];
    }
    slot_tokens[batch.slot(t)] = id;
  }
  co_return;
}
