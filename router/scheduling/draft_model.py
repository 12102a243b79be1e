"""Plans the passes of a draft model: how far each sequence should draft, and what the model must catch up on first.

The draft model's keys and values lie in the sequence's own blocks. They are computed only once drafting pays, so a
busy server does no work for it.
"""

from collections import defaultdict
from dataclasses import dataclass

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.router.scheduling.odds import ROW_COST, Odds
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import DraftSource, Proposal

_MOST_COST = 0.5  # a model whose passes were timed as dearer would never be tried


@dataclass(slots=True)
class _Record:
    seen: int = 0  # the tokens that the draft model has the KV of
    filled: range = range(0)  # the sequence's blocks that its latest pass completed


class DraftModel(DraftSource):
    def __init__(self, name: str, pool: BlockPool, cost: float, free_rows: int, pass_tokens: int, stride: int) -> None:
        """`cost` is a pass's, in steps. `stride` separates the placeholders of one pass from the next one's."""
        self._pool, self._cost, self._free_rows = pool, min(cost, _MOST_COST), free_rows
        self.name, self._pass_tokens, self._stride = name, pass_tokens, stride
        self._odds = Odds()
        self._written: dict[int, bytes] = {}  # for a block, the name of the last prefix that it was computed for
        self.states: dict[Sequence, _Record] = defaultdict(_Record)

    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> Proposal | None:
        limit = min(limit, spare_rows // running)
        if sequence.constrained or limit <= 0:  # a grammar's masks need drafts that are known
            return None
        record, known = self.states[sequence], len(sequence.tokens)
        self._skip_cached(sequence, record)
        if (known - record.seen) * self._cost / self._free_rows > (sequence.max_length - known) / 2:
            return None  # too little is left to repay catching up
        each = self._cost + running * ROW_COST / self._free_rows
        count, rate = self._odds.best(sequence, each, limit, running)
        return Proposal(self, count, rate) if count else None

    def catch_up(self, sequence: Sequence, step: Step) -> bool:
        """The first pass takes the tokens that the model has not seen, as far as they fit."""
        record, first = self.states[sequence], step.draft_passes[0] if step.draft_passes else Step(0)
        start = record.seen
        stop = min(len(sequence.tokens), start + self._pass_tokens - len(first.token_ids))
        if stop == start:
            return False
        step.draft_passes[:1] = [first]
        first.chunks.append(Chunk(sequence, start, stop - start, 0))
        first.token_ids += sequence.tokens[start:stop]
        record.seen, record.filled = stop, range(start // BLOCK_TOKENS, stop // BLOCK_TOKENS)
        return stop == len(sequence.tokens)

    def draft(self, sequence: Sequence, step: Step, count: int) -> list[int]:
        return plan_passes(sequence, step, count, self._stride)

    def learn(self, chunk: Chunk) -> None:
        record, blocks = self.states[chunk.sequence], chunk.sequence.blocks
        for index in record.filled:
            if name := self._pool.name_of(blocks[index]):
                self._written[blocks[index]] = name
        if chunk.sampled > 1:
            self._odds.learn(chunk.sequence, chunk.kept - 1, chunk.sampled - 1)

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._odds.forget(sequence)

    def _skip_cached(self, sequence: Sequence, record: _Record) -> None:
        for block in sequence.blocks[record.seen // BLOCK_TOKENS : (len(sequence.tokens) - 1) // BLOCK_TOKENS]:
            if self._written.get(block, b"") != self._pool.name_of(block):
                return
            record.seen += BLOCK_TOKENS - record.seen % BLOCK_TOKENS


def plan_passes(sequence: Sequence, step: Step, count: int, stride: int) -> list[int]:
    """Goes on from the chunk that ends the first pass, with a pass for each draft. Gives their placeholders."""
    passes, placeholders = step.draft_passes, list[int]()
    passes += [Step(0) for _ in range(count - len(passes))]
    for index, each in enumerate(passes[:count]):
        if index:
            each.chunks.append(Chunk(sequence, len(sequence.tokens) + index - 1, 1, 0))
            each.token_ids.append(placeholders[-1])
        each.chunks[-1].sampled = 1
        placeholders.append(-(index + 1) * stride - len(each.chunks))
    return placeholders
