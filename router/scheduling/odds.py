"""How often a drafter is right, and so how far it should draft."""

from collections import defaultdict
from dataclasses import dataclass

from lockstep.router.scheduling.sequence import Sequence

ROW_COST = 0.25  # of a row that is nearly free, against one that is not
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


class Odds:
    """A sequence's own record counts for more as it grows."""

    def __init__(self) -> None:
        self._shared = _Record(kept=7, checked=8)
        self._own = defaultdict[Sequence, _Record](_Record)
        self._declined = 0.0  # steps since it last drafted

    def chance(self, sequence: Sequence) -> float:
        """That a draft is kept, if those before it are."""
        own, shared = self._own[sequence], self._shared
        return (own.kept + _SHARED_WEIGHT * shared.kept / (shared.checked + 0.1)) / (own.checked + _SHARED_WEIGHT)

    def best(self, sequence: Sequence, cost: float, limit: int, running: int) -> tuple[int, float]:
        """How many drafts give the most tokens in a step's time, and how many tokens that is. Ask once a step.

        `cost` is each draft's, in steps.
        """
        self._own[sequence].fade(_OWN_MEMORY)
        chance = self.chance(sequence)
        rates = [(1 - chance ** (count + 1)) / (1 - chance) / (1 + count * cost) for count in range(limit + 1)]
        if (rate := max(rates)) >= _LEAST_RATE:
            return rates.index(rate), rate
        self._declined += 1 / running
        return int(self._declined >= _TRIAL_STEPS), 1.0

    def learn(self, sequence: Sequence, kept: int, drafted: int) -> None:
        self._shared.fade(_TRIAL_MEMORY if self._declined >= _TRIAL_STEPS else _SHARED_MEMORY)
        self._declined = 0.0
        for record in (self._own[sequence], self._shared):
            record.kept += kept
            record.checked += min(kept + 1, drafted)

    def forget(self, sequence: Sequence) -> None:
        self._own.pop(sequence, None)
