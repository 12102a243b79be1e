"""Speculative decoding: fills a step's spare rows with drafts, and keeps those that the model's own samples confirm."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step


@dataclass(slots=True)
class Proposal:
    """The drafts that a source offers for a sequence's next step. With none, it expects to have some soon."""

    source: "DraftSource"
    count: int
    rate: float  # the tokens that the sequence should then gain, in the time of a step without drafts
    known: list[int] = field(default_factory=list)  # empty if the step itself will compute them


@dataclass(slots=True)
class Report:
    """What the shards say of a step."""

    can_draft: bool  # every rank's drafter is ready
    passes_s: float
    check_s: float  # the rest of the step


class DraftSource(ABC):
    """One way of guessing tokens."""

    name = "model"  # in metrics
    states: dict[Sequence, Any]  # its own notes on each sequence, which the speculator drops with the sequence's blocks

    @abstractmethod
    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> Proposal | None:
        """At most `limit` drafts. It is asked after every step that has spare rows, whichever source was chosen."""

    def catch_up(self, sequence: Sequence, step: Step) -> bool:
        """Adds to the step what must be computed before any draft. True if drafts can follow in that same step."""
        return True

    def draft(self, sequence: Sequence, step: Step, count: int) -> list[int]:
        """The first drafts of its proposal: token ids, or placeholders for the samples of `step.draft_passes`."""
        return sequence.draft[:count]

    def lengthen(self, sequence: Sequence, masks: list[bytes], limit: int) -> Proposal | None:
        """A longer proposal, given a grammar's masks for the next token and after each draft that it allows."""
        return None

    def learn(self, chunk: Chunk) -> None:  # noqa: B027
        """The chunk that followed its proposal has been committed."""

    def observe(self, step: Step, report: Report) -> None:  # noqa: B027
        """Any step is back, and about to be committed."""


class Speculator:
    """Takes the proposal with the best rate, and of equal ones the first source's."""

    def __init__(self, cache: Cache, sources: Collection[DraftSource] = (), max_drafts: int = 0) -> None:
        self._cache, self.sources, self._max_drafts = cache, sources, max_drafts
        self.proposals: dict[Sequence, Proposal] = {}

    def extend(self, sequence: Sequence, step: Step, spare_rows: int, running: int) -> int:
        """Adds drafts after the sequence's last token, which ends the step so far. Gives their number."""
        proposal = self.proposals[sequence]
        count = min(proposal.count, spare_rows - step.drafts)
        if count <= 0 or not proposal.source.catch_up(sequence, step):
            return 0
        if sequence.constrained:
            count = min(count, len(sequence.masks) - 1)
        count = self._cache.grow_for_drafts(sequence, count, running)
        step.token_ids += proposal.source.draft(sequence, step, count)
        step.drafts += count
        step.draft_sources[sequence] = proposal.source.name
        return count

    def read(self, step: Step, samples: Iterable[list[int]]) -> None:
        """Takes the drafts that the step computed, a list for each of its passes."""
        for each, token_ids in zip(step.draft_passes, samples, strict=True):
            for chunk, token in zip([chunk for chunk in each.chunks if chunk.sampled], token_ids, strict=True):
                chunk.sequence.draft.append(token)

    def accept(self, chunk: Chunk, samples: list[int]) -> int:
        """Keeps each sample whose row followed only right guesses. Gives how many tokens now have their true KV."""
        sequence = chunk.sequence
        kept = 1
        while kept < len(samples) and samples[kept - 1] == sequence.draft[kept - 1]:
            kept += 1
        chunk.kept = kept
        sequence.tokens.extend(samples[:kept])
        sequence.planned = chunk.start + kept
        self._cache.truncate(sequence)
        return sequence.planned

    def propose(self, step: Step, spare_rows: int, running: int) -> None:
        """For each sequence that the committed step has lengthened."""
        chunks = [chunk for chunk in step.chunks if chunk.kept]
        for chunk in chunks:
            if spent := self.proposals.pop(chunk.sequence, None):
                spent.source.learn(chunk)
                chunk.sequence.draft = []
        for chunk in chunks if spare_rows > 0 else ():
            if not chunk.sequence.released:
                self._choose(chunk.sequence, spare_rows, running)

    def lengthen(self, sequence: Sequence, masks: list[bytes], spare_rows: int) -> bool:
        """Whether the masks led to a longer draft, which needs masks of its own."""
        for source in self.sources if sequence.decoding else ():
            if longer := source.lengthen(sequence, masks, self._limit(sequence, spare_rows)):
                self.proposals[sequence], sequence.draft = longer, longer.known
                return True
        return False

    def forget(self, sequence: Sequence) -> None:
        self.proposals.pop(sequence, None)
        sequence.draft = []
        for source in self.sources:
            source.states.pop(sequence, None)

    def _limit(self, sequence: Sequence, spare_rows: int) -> int:
        limit = min(self._max_drafts, spare_rows, sequence.max_length - len(sequence.tokens) - 1)
        if (owed := sequence.sampling.min_length - len(sequence.tokens)) > 0:
            limit = min(limit, owed - 1)  # a chunk's rows share their biases, which change there
        return limit

    def _choose(self, sequence: Sequence, spare_rows: int, running: int) -> None:
        limit = self._limit(sequence, spare_rows)
        offers = [offer for source in self.sources if (offer := source.propose(sequence, limit, spare_rows, running))]
        if offers:
            best = self.proposals[sequence] = max(offers, key=lambda offer: offer.rate)
            sequence.draft = best.known
