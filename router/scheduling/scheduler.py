"""Decides what each step computes. No I/O, clock or tensors: `plan` gives a step and `commit` takes its result."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.router.scheduling.budget import MIN_CHUNK_TOKENS, PromptBudget, Room
from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.sequence import Chunk, Row, Sequence, Step
from lockstep.router.scheduling.speculator import Speculator
from lockstep.router.scheduling.tower import Tower

ReadRows = Callable[[int, int, int], list[Row]]  # a result's rows from one to another, with that many top logprobs


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_step_tokens: int
    max_sequences: int  # at most `max_step_tokens`, so that every running sequence has a row
    chunking: bool = True  # False: a prompt is split only if it cannot fit in a step of its own
    free_rows: int = 0  # up to this many, a step's further rows cost next to nothing
    # A sequence with drafts or a grammar sits out a step that is planned ahead, and so loses a step's time where each
    # of the others gains a round trip's. This many of those make up for one.
    round_trips_a_step: float = 1.0


class Scheduler:
    """Admits in order of arrival, and lets short prompts share the steps of a long one.

    Each pool must hold the longest sequence.

    Up to two steps are in flight, and they are committed in order. The second names the first one's samples by
    placeholder.
    """

    def __init__(self, cache: Cache, policy: Policy, speculator: Speculator, tower: Tower | None = None) -> None:
        self.pool, self.speculator, self.tower = cache.pool, speculator, tower or Tower()
        self._cache, self._policy = cache, policy
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # admitted, oldest first
        self._prefilling: dict[Sequence, None] = {}  # the running ones that are not decoding yet
        self._in_flight: deque[Step] = deque()
        self._planned_steps = 0
        self._committed_steps = 0
        self._look_ahead = True  # False: the next step is better planned once those in flight are back
        self._may_admit = True  # False: the first in line did not fit, and nothing has changed since

    @property
    def waiting(self) -> Collection[Sequence]:
        """Those that no step has served yet, or that were preempted."""
        return [*(sequence for sequence in self._prefilling if not sequence.served), *self._waiting]

    @property
    def running(self) -> Collection[Sequence]:
        return [sequence for sequence in self._running if sequence.served]

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        self._may_admit |= first or not self._waiting
        self._waiting[sequence] = None
        if first:
            self._waiting.move_to_end(sequence, last=False)

    def release(self, sequence: Sequence) -> None:
        """Ends a sequence, for any reason. Its blocks are free once the steps that name them are back."""
        sequence.released = True
        for queue in (self._waiting, self._running, self._prefilling):
            queue.pop(sequence, None)
        self.tower.forget(sequence)
        self._may_admit = True
        if sequence.last_step < self._committed_steps:
            self._free(sequence)

    def give_masks(self, sequence: Sequence, masks: list[bytes]) -> bool:
        """False if the speculator has guessed further on the strength of them, so that new ones are needed."""
        if self.speculator.lengthen(sequence, masks, self._spare_rows() // max(len(self._running), 1)):
            return False
        sequence.masks = masks
        return True

    def reads(self, slot: int) -> bool:
        """Whether a step in flight computes with the adapter in that slot, or for 0 with the model's weights."""
        work = [each.sequence for step in self._in_flight for each in step.chunks]
        work += [each.sequence for step in self._in_flight for each in step.encodes]
        return any(slot in (0, sequence.adapter) for sequence in work)

    def plan(self, budget: PromptBudget) -> Step | None:
        """The next step, or None if there is nothing to do until a commit, an arrival or a mask."""
        if self._in_flight and (len(self._in_flight) > 1 or not self._look_ahead):
            return None
        self._look_ahead = True
        step = Step(self._planned_steps)
        if self._plan_drafts(step):
            self._look_ahead = False
        elif not self._plan_tokens(step, budget):
            return None
        if step.prompts:
            step.cache_inputs |= self.tower.inputs(step.chunks)
        for group in self._cache.groups:
            step.cache_inputs |= group.inputs(step.chunks)
            for each in step.draft_passes:
                each.cache_inputs |= group.draft_inputs(each.chunks)
        if (proposals := self.speculator.proposals) or step.constrained:
            held = sum(chunk.sequence.constrained or chunk.sequence in proposals for chunk in step.chunks)
            self._look_ahead &= len(step.chunks) - held >= held * self._policy.round_trips_a_step
        self._in_flight.append(step)
        self._planned_steps += 1
        return step

    def commit(self, token_ids: list[int], drafts: Iterable[list[int]] = (), scores: ReadRows | None = None) -> Step:
        """Takes the result rows of the oldest step in flight, and gives that step with each chunk's `kept` set.

        A sequence that reaches its `max_length` is planned no further, and stays until it is released.
        """
        step = self._in_flight.popleft()
        self._committed_steps += 1
        cache, speculator = self._cache, self.speculator
        if step.draft_passes:
            speculator.read(step, drafts)
        if step.only_drafts:
            self._commit_drafts(step)
        for chunk in step.prompts:
            chunk.recalled = cache.scores.take_recalled(chunk.sequence)
        row = 0
        for chunk in step.chunks:
            sequence, sampled = chunk.sequence, chunk.sampled
            written = chunk.start + chunk.length
            if chunk.scored:
                if scores and cache.caching:
                    rows = scores(row, row + len(chunk.scored), sequence.sampling.top_n)
                    cache.scores.note(sequence, chunk.scored, rows)
                row += len(chunk.scored)
                sequence.unscored = range(chunk.scored.stop, sequence.unscored.stop)
            if sampled == 1:
                sequence.tokens.append(token_ids[row])
                chunk.kept = 1
            elif sampled:
                written = speculator.accept(chunk, token_ids[row : row + sampled])
            row += sampled
            if step.constrained and sampled:
                sequence.masks = []
            if cache.groups or (cache.caching and written >= (sequence.prefix_blocks + 1) * BLOCK_TOKENS):
                cache.commit(sequence, written)
            if sequence.released and sequence.last_step == step.number:
                self._free(sequence)
        self._may_admit |= bool(step.prompts or step.drafts)
        if speculator.sources:
            speculator.propose(step, self._spare_rows(), len(self._running))
        return step

    def _plan_tokens(self, step: Step, budget: PromptBudget) -> bool:
        """Whether there are any, or work for the tower. Streams sit the step out if it owes a picture their rows."""
        owed = self.tower.owed
        if owed and owed.tokens + len(self._running) - len(self._prefilling) > self._policy.max_step_tokens:
            self._advance_prompts(step, budget)
            if step.prefills:
                return True
        self._advance_decoding(step)
        if self._prefilling or (self._waiting and self._may_admit):
            self._advance_prompts(step, budget)
        return bool(step.chunks or step.encodes)

    def _plan_drafts(self, step: Step) -> bool:
        """Whether the step only drafts. No other is in flight beside such a step, and no prompt waits for it."""
        if self._in_flight or self._spare_rows() <= 0 or (self._waiting and self._may_admit):
            return False
        return self.speculator.plan_apart(step, len(self._running))

    def _commit_drafts(self, step: Step) -> None:
        for sequence in self.speculator.commit_apart(step):
            if sequence.released:
                self._free(sequence)

    def _advance_decoding(self, step: Step) -> None:
        """This loop and the one in `commit` run for every token served, so they call as little as they can."""
        chunks, token_ids = step.chunks, step.token_ids
        groups, proposals = self._cache.groups, self.speculator.proposals
        spare_rows = self._spare_rows() if proposals else 0
        for sequence in list(self._running):
            start = sequence.planned
            if not sequence.decoding or start + 1 >= sequence.max_length:
                continue
            if start < len(sequence.tokens):
                token = sequence.tokens[start]
            elif sequence.constrained or start > len(sequence.tokens):  # the latter has drafts in flight
                continue
            else:
                token = sequence.placeholder
            if sequence.constrained and not sequence.masks:
                continue
            if (groups or not start % BLOCK_TOKENS) and not self._grow_or_preempt(sequence, step):
                continue
            token_ids.append(token)
            length = 1
            if spare_rows > 0 and token >= 0 and sequence in proposals:  # a draft must follow a token that is known
                length += self.speculator.extend(sequence, step, spare_rows, len(self._running))
            if sequence.constrained:
                step.constrained = True
            sequence.planned = start + length
            sequence.last_step = step.number
            sequence.placeholder = -1 - len(chunks)
            chunks.append(Chunk(sequence, start, length, length))

    def _grow_or_preempt(self, sequence: Sequence, step: Step) -> bool:
        while self._cache.reach(sequence) <= sequence.planned:
            if self._in_flight:
                # A victim's blocks would not be free yet. Sit this step out, and let the pipeline drain.
                self._look_ahead = False
                return False
            victim, _ = self._running.popitem()
            self._prefilling.pop(victim, None)
            self.tower.forget(victim)
            self._free(victim)
            self.add(victim, first=True)
            step.preempted += victim.served
            if victim is sequence:
                return False
        self._cache.grow(sequence, sequence.planned + 1)
        return True

    def _advance_prompts(self, step: Step, budget: PromptBudget) -> None:
        self._admit_waiting()
        owed = self.tower.owed
        self.tower.begin()
        streams = len(self._running) > len(self._prefilling)
        cost = budget.most if not self._policy.chunking else budget.beside_streams if streams else budget.alone
        tokens = self._policy.max_step_tokens - len(step.token_ids)
        # The next block of each prompt that is being computed. Whoever needs the same one waits, then shares it.
        underway = {chunk.sequence.next_key() for earlier in self._in_flight for chunk in earlier.prompts}
        underway.update(sequence.next_key() for sequence in self._prefilling if sequence.is_past_its_prefix())

        half = owed.tokens if owed else tokens // 2
        room = Room(budget, half, cost / 2, least=half if owed else 0)
        for sequence in [owed.sequence] if owed else self._short_prompts(budget):
            self._advance_prompt(sequence, step, room, underway)
        # The other half, and what is left of that one, in order of age. So no prompt starves.
        room = Room(budget, room.tokens + tokens - half, room.cost + cost / 2, least=MIN_CHUNK_TOKENS)
        for sequence in [each for each in self._prefilling if each.last_step != step.number]:
            self._advance_prompt(sequence, step, room, underway)

    def _admit_waiting(self) -> None:
        promised = 0
        for sequence in self._prefilling:
            self._cache.reuse(sequence)
            promised += sequence.missing_blocks()
        while self._waiting and self._may_admit and len(self._running) < self._policy.max_sequences:
            sequence = next(iter(self._waiting))
            self._may_admit = self._cache.admit(sequence, self._prefilling, promised, len(self._running))
            if self._may_admit:
                promised += sequence.missing_blocks()
                del self._waiting[sequence]
                self._running[sequence] = self._prefilling[sequence] = None

    def _short_prompts(self, budget: PromptBudget) -> list[Sequence]:
        """Those that may take half a step ahead of the oldest, shortest first.

        They have under half as much left to do, which is when they gain more than the oldest loses.
        """
        if len(self._prefilling) < 2 or not self._policy.chunking:
            return []
        left = {
            each: budget.cost(each.planned, len(each.tokens) - each.planned, bool(each.unscored))
            + self.tower.cost(each, budget)
            for each in self._prefilling
        }
        oldest = next(iter(left.values()))
        return sorted((each for each, cost in left.items() if cost < oldest / 2), key=left.__getitem__)

    def _advance_prompt(self, sequence: Sequence, step: Step, room: Room, underway: set[bytes]) -> None:
        if room.is_full:
            return
        if self._cache.awaits(sequence, underway):
            self.tower.forget(sequence)  # the one that it waits for may need its rows
            return
        start, known, end = sequence.planned, len(sequence.tokens), sequence.prompt_stop()
        wanted = known - 1 if sequence.constrained and not sequence.masks else end
        backed = min(wanted, self._cache.reach(sequence))
        stop = self.tower.advance(sequence, step, room, backed)
        if stop == start or (not self._policy.chunking and step.prompts and stop < wanted):
            return
        room.take(start, stop - start, bool(sequence.unscored))
        self._cache.grow(sequence, stop)
        if stop == end:
            del self._prefilling[sequence]
            sequence.decoding = True
            sequence.placeholder = -1 - len(step.chunks)
            step.constrained |= sequence.constrained
        sequence.planned = stop
        sequence.last_step, sequence.served = step.number, True
        scored = range(max(start, sequence.unscored.start), min(stop, sequence.unscored.stop))
        chunk = Chunk(sequence, start, stop - start, int(stop == known), scored)
        step.chunks.append(chunk)
        step.prompts.append(chunk)
        step.token_ids += sequence.tokens[start:stop]
        underway.add(sequence.next_key())

    def _spare_rows(self) -> int:
        if self._prefilling:
            return 0
        return min(self._policy.free_rows, self._policy.max_step_tokens) - len(self._running)

    def _free(self, sequence: Sequence) -> None:
        self._cache.free(sequence)
        self.speculator.forget(sequence)
        sequence.decoding = False
        self._may_admit = True
