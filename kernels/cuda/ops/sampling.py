"""Launches ops on token ids: those that a step takes, and those that it chooses."""

from torch import Tensor

from lockstep.kernels.cuda import processors, rowwise, sampling, sizes
from lockstep.kernels.cuda.ops.base import Launcher
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import Batch, Choices, LogitRows

TOKEN_BLOCK = 128


class SamplingOps(Launcher):
    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        self.launch(
            rowwise.load_tokens, (ceil_div(len(batch.token_ids), TOKEN_BLOCK),),
            batch.token_ids, batch.positions, batch.sequences, batch.block_tables, batch.table_starts, batch.num_tokens,
            last_sampled, slot_tokens, BLOCK=TOKEN_BLOCK,
        )  # fmt: skip

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        scores, peaks, summaries = (self._scratch[f"sampler_{name}"] for name in ("scores", "peaks", "summaries"))
        vocab_size, slices = logits.shape[1], ceil_div(logits.shape[1], sizes.VOCABULARY_SLICE)
        wanted = rows.count, rows.tokens, rows.targets
        self.launch(
            processors.adjust, (len(logits), slices),
            logits, scores, peaks, *wanted, rows.masked, rows.masks, rows.records,
            rows.bias_starts, rows.bias_ids, rows.bias_values,
            batch.token_ids, batch.positions, batch.sequences, batch.block_tables, batch.table_starts, slot_tokens,
            logits.stride(0), rows.masks.stride(0), vocab_size, SLICES=slices, num_warps=8,
        )  # fmt: skip
        self.launch(
            processors.truncate, (len(logits),),
            scores, peaks, *wanted, rows.records, batch.sequences, vocab_size,
            SLICES=slices, SLICES_BLOCK=power_of_two(slices), num_warps=16,
        )  # fmt: skip
        self.launch(
            sampling.choose, (len(logits), slices),
            logits, scores, peaks, summaries, self._scratch["tickets"], *wanted, rows.records,
            batch.positions, batch.sequences, batch.query_starts, last_sampled,
            out.token_ids, out.logprobs, out.top_ids, out.top_logprobs, logits.stride(0), vocab_size,
            out.top_ids.shape[1], SLICES=slices, SLICES_BLOCK=power_of_two(slices), num_warps=8,
        )  # fmt: skip
