"""Speculative decoding: fills a step's spare rows with drafts, and keeps those that the model's own samples confirm."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.forced import FORCED, with_forced_token
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step


@dataclass(slots=True)
class Proposal:
    """The drafts that a source offers for a sequence's next step. With none, it expects to have some soon."""

    source: "DraftSource | None"  # None if there are only forced tokens
    count: int
    rate: float  # the tokens that the sequence should then gain, in the time of a step without drafts
    known: list[int] = field(default_factory=list)  # empty if the step itself will compute them
    passes: int = 0  # with no drafts yet: the most that a step of their own should compute first


@dataclass(slots=True)
class Report:
    """What the shards say of a step."""

    can_draft: bool  # every rank's drafter is ready
    seconds: float
    chances: list[list[float]]  # of a step that only drafts, for each pass that ran: that each draft is right


class DraftSource(ABC):
    """One way of guessing tokens."""

    name: str  # in metrics
    states: dict[Sequence, Any]  # its own notes on each sequence, which go with the sequence's blocks

    @abstractmethod
    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> Proposal | None:
        """At most `limit` drafts. It is asked after every step that has spare rows, whichever source was chosen."""

    def catch_up(self, sequence: Sequence, step: Step) -> bool:
        """Adds to the step what must be computed before any draft. True if drafts can follow in that same step."""
        return True

    def draft(self, sequence: Sequence, step: Step, count: int) -> list[int]:
        """Plans that many drafts that are not known yet. Gives placeholders for the samples of `step.draft_passes`."""
        raise NotImplementedError

    def learn(self, chunk: Chunk) -> None:  # noqa: B027
        """The chunk that followed its proposal has been committed."""

    def observe(self, step: Step, report: Report) -> None:  # noqa: B027
        """Any step is back, and about to be committed."""

    def forget(self, sequence: Sequence) -> None:
        self.states.pop(sequence, None)


class Speculator:
    """Takes the proposal with the best rate, and of equal ones the first source's. A grammar may then lengthen it."""

    def __init__(self, cache: Cache, sources: Collection[DraftSource] = (), max_drafts: int = 0) -> None:
        self._cache, self.sources, self._max_drafts = cache, sources, max_drafts
        self.proposals: dict[Sequence, Proposal] = {}
        self._forced_from: dict[Sequence, int] = {}  # where in its draft the grammar's tokens begin

    def plan_apart(self, step: Step, running: int) -> bool:
        """Gives an empty step the passes that proposals ask for. False if there are none."""
        for sequence, proposal in self.proposals.items():
            has_masks = sequence.masks or not sequence.constrained
            if not (proposal.passes and has_masks and self._cache.reach(sequence) > sequence.planned):
                continue
            self._cache.grow(sequence, sequence.planned + 1)
            if count := self._cache.grow_for_drafts(sequence, proposal.passes, running):
                assert proposal.source
                proposal.source.draft(sequence, step, count)
                sequence.last_step = step.number
            else:
                self._cache.truncate(sequence)
            proposal.passes = 0
        return bool(step.draft_passes)

    def commit_apart(self, step: Step) -> list[Sequence]:
        """Gives the sequences that such a step has drafted for. They need new masks."""
        sequences = [chunk.sequence for chunk in step.draft_passes[0].chunks]
        for sequence in sequences:
            self.proposals[sequence].count, sequence.masks = len(sequence.draft), []
            self._cache.truncate(sequence)
        return sequences

    def extend(self, sequence: Sequence, step: Step, spare_rows: int, running: int) -> int:
        """Adds drafts after the sequence's last token, which ends the step so far. Gives their number."""
        proposal = self.proposals[sequence]
        count, source = min(proposal.count, spare_rows - step.drafts), proposal.source
        if count <= 0 or not (sequence.draft or (source and source.catch_up(sequence, step))):
            return 0
        if sequence.constrained:
            count = min(count, len(sequence.masks) - 1)
        count = self._cache.grow_for_drafts(sequence, count, running)
        step.token_ids += (
            source.draft(sequence, step, count) if source and not sequence.draft else sequence.draft[:count]
        )
        step.drafts += count
        guessed = self._forced_from.get(sequence, count)
        step.draft_sources[sequence] = [source.name if source and index < guessed else FORCED for index in range(count)]
        return count

    def read(self, step: Step, samples: Iterable[list[int]]) -> None:
        """Takes the drafts that the step computed, a list for each of its passes that ran."""
        for each, token_ids in zip(step.draft_passes, samples, strict=bool(step.chunks)):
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
                if spent.source:
                    spent.source.learn(chunk)
                self._forced_from.pop(chunk.sequence, None)
                chunk.sequence.draft = []
        for chunk in chunks if spare_rows > 0 else ():
            if not chunk.sequence.released:
                self._choose(chunk.sequence, spare_rows, running)

    def lengthen(self, sequence: Sequence, masks: list[bytes], spare_rows: int) -> bool:
        """Whether the masks led to a longer draft, which needs masks of its own."""
        longer = sequence.decoding and with_forced_token(sequence.draft, masks, self._limit(sequence, spare_rows))
        if not longer:
            return False
        proposal = self.proposals.setdefault(sequence, Proposal(None, 0, 1.0))
        sequence.draft, proposal.count, proposal.passes = longer, len(longer), 0
        self._forced_from.setdefault(sequence, len(longer) - 1)
        return True

    def forget(self, sequence: Sequence) -> None:
        self.proposals.pop(sequence, None)
        self._forced_from.pop(sequence, None)
        sequence.draft = []
        for source in self.sources:
            source.forget(sequence)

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
