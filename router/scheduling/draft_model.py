"""Plans the passes of a draft model: how far each sequence should draft, and what the model must catch up on first.

The draft model's keys and values lie in the sequence's own blocks. They are computed only once drafting pays, so a
busy server does no work for it.
"""

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step

_PRIOR_KEPT, _PRIOR_REJECTED = 3.0, 1.0
_MOST_COST = 0.5  # a model whose passes were timed as dearer would never be tried
_MEMORY = 0.9  # of a sequence's record, from one step to the next
_ROW_COST = 0.25  # of a row that is nearly free, against one that is not


class DraftModel:
    def __init__(self, pool: BlockPool, cost: float, free_rows: int, pass_tokens: int, stride: int) -> None:
        """`cost` is a pass's, in steps. `stride` separates the placeholders of one pass from the next one's."""
        self._pool, self._cost, self._free_rows = pool, min(cost, _MOST_COST), free_rows
        self._pass_tokens, self._stride = pass_tokens, stride
        self._written: dict[int, bytes] = {}  # for a block, the name of the last prefix that it was computed for

    def best_length(self, sequence: Sequence, limit: int, running: int) -> tuple[int, float]:
        """The number of drafts that gives the most tokens in a step's time, and that many tokens."""
        sequence.drafts_kept *= _MEMORY
        sequence.drafts_rejected *= _MEMORY
        self._skip_cached(sequence)
        known = len(sequence.tokens)
        if (known - sequence.drafted) * self._cost / self._free_rows > (sequence.max_length - known) / 2:
            return 0, 1.0  # too little is left to repay catching up
        kept = sequence.drafts_kept + _PRIOR_KEPT
        chance = kept / (kept + sequence.drafts_rejected + _PRIOR_REJECTED)
        each = self._cost + running * _ROW_COST / self._free_rows
        rates = [(1 - chance ** (count + 1)) / (1 - chance) / (1 + count * each) for count in range(limit + 1)]
        return rates.index(max(rates)), max(rates)

    def catch_up(self, sequence: Sequence, step: Step) -> bool:
        """Adds the sequence's tokens that the model has not seen to the first pass. True if that is all of them."""
        if not step.draft_passes:
            step.draft_passes.append(Step(0))
        first, start = step.draft_passes[0], sequence.drafted
        stop = min(len(sequence.tokens), start + self._pass_tokens - len(first.token_ids))
        if stop == start:
            return False
        first.chunks.append(Chunk(sequence, start, stop - start, 0))
        first.token_ids += sequence.tokens[start:stop]
        sequence.drafted = stop
        return stop == len(sequence.tokens)

    def draft(self, sequence: Sequence, step: Step, count: int) -> list[int]:
        """Placeholders for that many drafts, for the sequence that has just caught up."""
        passes, placeholders = step.draft_passes, list[int]()
        passes += [Step(0) for _ in range(count - len(passes))]
        for index, each in enumerate(passes[:count]):
            if index:
                each.chunks.append(Chunk(sequence, sequence.drafted + index - 1, 1, 0))
                each.token_ids.append(placeholders[-1])
            each.chunks[-1].sampled = 1
            placeholders.append(-(index + 1) * self._stride - len(each.chunks))
        return placeholders

    def read(self, step: Step, drafts: list[list[int]]) -> None:
        for each, token_ids in zip(step.draft_passes, drafts, strict=True):
            for chunk, token in zip([chunk for chunk in each.chunks if chunk.sampled], token_ids, strict=True):
                chunk.sequence.draft.append(token)

    def learn(self, step: Step) -> None:
        """After the step's commit."""
        for chunk in step.draft_passes[0].chunks:
            for block in chunk.sequence.blocks[
                chunk.start // BLOCK_TOKENS : (chunk.start + chunk.length) // BLOCK_TOKENS
            ]:
                if name := self._pool.name_of(block):
                    self._written[block] = name
        for chunk in step.chunks:
            if chunk.sampled > 1 and chunk.sequence.model_drafts:
                chunk.sequence.drafts_kept += chunk.kept - 1
                chunk.sequence.drafts_rejected += chunk.kept < chunk.sampled

    def _skip_cached(self, sequence: Sequence) -> None:
        for block in sequence.blocks[sequence.drafted // BLOCK_TOKENS : (len(sequence.tokens) - 1) // BLOCK_TOKENS]:
            if self._written.get(block, b"") != self._pool.name_of(block):
                return
            sequence.drafted += BLOCK_TOKENS - sequence.drafted % BLOCK_TOKENS
