"""Plans the passes of the model's own 4-bit copy, and drafts only as far as its measured cost and acceptance repay.

The passes are a step of their own. So the shards can end it when the copy is unsure, and a grammar sees the drafts
before they are checked. The copy reads the model's keys and values, and never catches up. What it writes lies past the
sequence's last computed token, where nothing is read before it is written again.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

from lockstep.router.scheduling.draft_model import plan_passes
from lockstep.router.scheduling.odds import ROW_COST, Odds
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import DraftSource, Proposal, Report

_FIRST_COSTS = (0.35,) * 3  # of a pass, in steps. They outvote the first timings, which are of cold memory
_TIMINGS = 7  # whose median is the cost, unless the latest is lower: trials are too rare to wait for several
_MEMORY = 0.95


@dataclass(slots=True)
class _Run:
    """A sequence's drafts."""

    least_chance: float = 0.0  # that those so far are all right, for another to be worth its pass
    drafts: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # as the copy sees them
    # Of its earlier ones that were checked: how many were right, and how many the copy expected to be.
    kept: float = 8.0
    expected: float = 8.0


class SelfDraft(DraftSource):
    name = "self"

    def __init__(self, free_rows: int, stride: int) -> None:
        """`stride` separates the placeholders of one pass from the next one's."""
        self._row_cost, self._stride = ROW_COST / free_rows, stride
        self._ready = False
        self._costs = defaultdict[int, deque[float]](lambda: deque(_FIRST_COSTS, _TIMINGS))  # by a step's sequences
        self._pass_s = 0.0  # in the step before, if that drafted
        self._odds = {constrained: Odds() for constrained in (False, True)}  # only a first draft has a mask
        self.states: dict[Sequence, _Run] = defaultdict(_Run)

    def observe(self, step: Step, report: Report) -> None:
        self._ready = report.can_draft
        if self._pass_s and step.chunks and not step.prefills:
            plain_s = report.seconds / (1 + step.drafts * self._row_cost)
            self._costs[len(step.chunks)].append(self._pass_s / plain_s)
        self._pass_s = report.seconds / len(report.chances) if report.chances else 0.0
        for each, chances in zip(step.draft_passes, report.chances, strict=False):
            for chunk, chance in zip(each.chunks, chances, strict=True):
                self.states[chunk.sequence].chances.append(chance)

    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> Proposal | None:
        limit = min(limit, spare_rows // running)
        if not self._ready or limit <= 0:
            return None
        odds, costs = self._odds[sequence.constrained], self._costs[running]
        cost = min(median(costs), costs[-1]) + running * self._row_cost
        count, rate = odds.best(sequence, cost, limit, running)
        self.states[sequence].least_chance = rate * cost / odds.chance(sequence) if count else 1.0
        return Proposal(self, 0, rate, passes=limit if rate > 1 else 1) if count else None

    def draft(self, sequence: Sequence, step: Step, count: int) -> list[int]:
        step.draft_passes = step.draft_passes or [Step(0)]
        first, run = step.draft_passes[0], self.states[sequence]
        first.chunks.append(Chunk(sequence, sequence.planned, 1, 0))
        first.token_ids.append(sequence.tokens[sequence.planned])
        first.constrained |= sequence.constrained
        run.drafts = sequence.draft = []
        placeholders = plan_passes(sequence, step, count, self._stride)
        # The copy cannot know what an adapter or a grammar makes of its drafts.
        trust, least = min(run.kept / run.expected, 1.0), run.least_chance
        for each in step.draft_passes[1:count]:
            least = min(least / trust, 2.0)
            each.least_chance += least
        return placeholders

    def learn(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        run, came = self.states[sequence], sequence.tokens[chunk.start + 1 :]
        if outcomes := [draft == token for draft, token in zip(run.drafts, came, strict=False)]:
            kept = [*outcomes, False].index(False)
            self._odds[sequence.constrained].learn(sequence, kept, len(outcomes))
            run.kept = _MEMORY * run.kept + kept
            run.expected = _MEMORY * run.expected + sum(run.chances[: min(kept + 1, len(outcomes))])
        run.drafts, run.chances = [], []

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._odds[sequence.constrained].forget(sequence)
