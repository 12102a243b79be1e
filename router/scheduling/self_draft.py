"""Plans the passes of the model's own 4-bit copy, and drafts only as far as its measured cost and acceptance repay.

The copy reads the model's keys and values, so it never catches up. What it writes lies under the rows of the step that
checks its drafts, and that step overwrites it all.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import median

from lockstep.router.scheduling.draft_model import ROW_COST, best_count, plan_passes
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import DraftSource, Proposal, Report

_FIRST_COST = 0.35  # of a pass, in steps, until one has been timed
_TIMINGS = 7  # whose median is the cost
_LEAST_RATE = 1.1  # covers the step's not being planned ahead, and the error of the estimate
_TRIAL_STEPS = 64  # while drafting does not pay, it is tried once in this many
_SHARED_WEIGHT = 12  # how many of a sequence's own drafts the record of all sequences is worth
_OWN_MEMORY, _SHARED_MEMORY, _TRIAL_MEMORY = 0.95, 0.98, 0.75


@dataclass(slots=True)
class _Record:
    kept: float = 0.0
    checked: float = 0.0  # a step's drafts, up to the first that was rejected

    def fade(self, memory: float) -> None:
        self.kept *= memory
        self.checked *= memory


class SelfDraft(DraftSource):
    name = "self"

    def __init__(self, free_rows: int, stride: int) -> None:
        """`stride` separates the placeholders of one pass from the next one's."""
        self._row_cost, self._stride = ROW_COST / free_rows, stride
        self._ready = False
        self._costs = defaultdict[int, deque[float]](lambda: deque([_FIRST_COST], _TIMINGS))  # by a step's sequences
        self._shared = _Record(kept=7, checked=8)
        self._declined = 0.0  # steps since it last drafted
        self.states: dict[Sequence, _Record] = defaultdict(_Record)

    def observe(self, step: Step, report: Report) -> None:
        self._ready = report.can_draft
        if step.draft_passes and not step.prompts:
            plain_s = report.check_s / (1 + step.drafts * self._row_cost)
            self._costs[len(step.chunks)].append(report.passes_s / len(step.draft_passes) / plain_s)

    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> Proposal | None:
        limit = min(limit, spare_rows // running)
        if not self._ready or sequence.constrained or limit <= 0:  # a grammar's masks need drafts that are known
            return None
        own, shared = self.states[sequence], self._shared
        own.fade(_OWN_MEMORY)
        chance = (own.kept + _SHARED_WEIGHT * shared.kept / (shared.checked + 0.1)) / (own.checked + _SHARED_WEIGHT)
        count, rate = best_count(chance, median(self._costs[running]) + running * self._row_cost, limit)
        if rate >= _LEAST_RATE:
            return Proposal(self, count, rate)
        self._declined += 1 / running
        return Proposal(self, 1, 1.0) if self._declined >= _TRIAL_STEPS else None

    def draft(self, sequence: Sequence, step: Step, count: int) -> list[int]:
        if count:
            step.draft_passes = step.draft_passes or [Step(0)]
            step.draft_passes[0].chunks.append(Chunk(sequence, sequence.planned, 1, 0))
            step.draft_passes[0].token_ids.append(sequence.tokens[sequence.planned])
        return plan_passes(sequence, step, count, self._stride)

    def learn(self, chunk: Chunk) -> None:
        if chunk.sampled > 1:
            self._shared.fade(_TRIAL_MEMORY if self._declined >= _TRIAL_STEPS else _SHARED_MEMORY)
            self._declined = 0.0
            for record in (self.states[chunk.sequence], self._shared):
                record.kept += chunk.kept - 1
                record.checked += min(chunk.kept, chunk.sampled - 1)
