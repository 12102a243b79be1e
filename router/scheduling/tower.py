"""Plans the image tower's work, a few stages in a step, and lets each prompt go as far as its units are encoded."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from lockstep.proto.steps import STEP_PIXEL_BYTES, Column
from lockstep.router.scheduling.budget import PromptBudget, Room
from lockstep.router.scheduling.row_store import Entry, RowStore
from lockstep.router.scheduling.sequence import Chunk, Encode, Sequence, Step
from lockstep.router.scheduling.units import Placement, Unit


class Owed(NamedTuple):
    """The next step begins with this chunk, which cannot be cut and which others have crowded out of the last."""

    sequence: Sequence
    tokens: int


class Tower:
    """A sequence holds a unit's rows from when its prompt reaches the unit until it has passed it.

    So it needs room for only one unit at a time, and whoever holds rows needs no others to let go of them. Those that
    find too few rows get them in turn. Units are encoded in turn too, and a sequence spends its share of a step on any
    that are ahead of its own. So none waits for a sequence that is itself held up.
    """

    def __init__(self, store: RowStore | None = None, stages: int = 0) -> None:
        self.store, self._stages = store or RowStore(0), stages
        self._held: dict[Sequence, dict[Placement, Entry]] = {}
        self._queue: OrderedDict[Entry, Unit] = OrderedDict()  # those to encode; the first may be under way
        self._stage = 0  # the next one of that first
        self._short_of_rows: dict[Sequence, Placement] = {}  # the earliest first
        self.owed: Owed | None = None

    def cost(self, sequence: Sequence, budget: PromptBudget) -> float:
        """Of the units that the rest of its prompt needs encoded."""
        ahead = sequence.pictures.within(sequence.planned, len(sequence.tokens))
        units = {each.unit.digest: each.unit for each in ahead}
        missing = [unit for digest, unit in units.items() if not _is_complete(self.store.find(sequence, digest))]
        return self._stages * sum(budget.stage_cost(unit) for unit in missing)

    def begin(self) -> None:
        """Before a step's prompts: lets go of the units that sequences have passed, or skipped with the cache."""
        self.owed = None
        for sequence, held in list(self._held.items()):
            self._release(sequence, [each for each in held if each.stop <= sequence.planned])
        for sequence, placement in list(self._short_of_rows.items()):
            if placement.stop <= sequence.planned:
                del self._short_of_rows[sequence]

    def advance(self, sequence: Sequence, step: Step, room: Room, limit: int) -> int:
        """Gives where its next chunk should stop, at `limit` or before. Adds to the step the stages that it needs."""
        start, scored, pictures = sequence.planned, bool(sequence.unscored), sequence.pictures
        # Only the units that this chunk reaches, so a prompt never holds rows that it is far from reading.
        for placement in pictures.within(start, limit):
            before = max(placement.start - start, 0)
            reached, reserved = room.fit(start, before + 1, scored) > before, room.budget.cost(start, before, scored)
            if not (reached and self._prepare(sequence, placement, step, room, reserved)):
                limit = start + before
                break
        stop = start + room.fit(start, limit - start, scored)
        whole = pictures.whole_around(stop)
        if whole is None:
            return stop
        if whole.start > start or whole.stop > limit or stop == start:
            return max(whole.start, start)
        if whole.stop - start <= room.tokens:  # whatever it costs
            return whole.stop
        if room.least or not self.owed:  # the former marks the oldest that can go on
            self.owed = Owed(sequence, whole.stop - start)
        return start

    def inputs(self, chunks: list[Chunk]) -> dict[str, Column]:
        """Its field of the step that has those chunks."""
        if not self._held:
            return {}
        rows, first = array("i", [0]) * sum([chunk.length for chunk in chunks]), 0
        for chunk in chunks:
            for placement in chunk.sequence.pictures.within(chunk.start, chunk.start + chunk.length):
                stored, offset = self._held[chunk.sequence][placement].rows, 0
                for run in placement.runs:
                    start, stop = max(run.start, chunk.start), min(run.stop, chunk.start + chunk.length)
                    if start < stop:
                        source, target = offset + start - run.start, first + start - chunk.start
                        rows[target : target + stop - start] = stored[source : source + stop - start]
                    offset += len(run)
            first += chunk.length
        return {"stored_rows": rows.tolist()}

    def forget(self, sequence: Sequence) -> None:
        """It has ended, was preempted, or waits for another's blocks. A unit that nobody else wants is abandoned."""
        self._short_of_rows.pop(sequence, None)
        if self.owed and self.owed.sequence is sequence:
            self.owed = None
        if sequence in self._held:
            self._release(sequence, list(self._held[sequence]))

    def _prepare(self, sequence: Sequence, placement: Placement, step: Step, room: Room, reserved: float) -> bool:
        """Whether the unit's rows will be there for this step. `reserved` of the room is for the tokens before it."""
        entry = self._held.get(sequence, {}).get(placement) or self._hold(sequence, placement)
        if entry is None:
            return False
        while not entry.complete:
            unit = next(iter(self._queue.values()))
            cost = room.budget.stage_cost(unit)
            count = self._stages - self._stage
            if cost * count > room.cost - reserved:
                count = max(int((room.cost - reserved) / cost), 0 if step.encodes else 1)
            sent = 0 if self._stage else sum(len(each.pixels) for each in step.encodes)
            if not count or (sent and sent + len(unit.pixels) > STEP_PIXEL_BYTES):
                # What is left would only let younger prompts start, and slow this one.
                room.cost, room.least = reserved, 0
                return False
            room.cost, room.least = max(room.cost - cost * count, reserved), 0
            self._encode(step, count)
        return True

    def _hold(self, sequence: Sequence, placement: Placement) -> Entry | None:
        unit = placement.unit
        has_turn = next(iter(self._short_of_rows), sequence) is sequence
        if not has_turn or not (entry := self.store.hold(sequence, unit.digest, unit.rows)):
            self._short_of_rows[sequence] = placement
            return None
        self._short_of_rows.pop(sequence, None)
        self._held.setdefault(sequence, {})[placement] = entry
        if not entry.complete:
            self._queue.setdefault(entry, unit)
        return entry

    def _encode(self, step: Step, count: int) -> None:
        entry, unit = next(iter(self._queue.items()))
        stages = range(self._stage, self._stage + count)
        entry.complete = stages.stop == self._stages
        step.encodes.append(Encode(entry.holders[0], unit, stages, entry.rows.tobytes() if entry.complete else b""))
        entry.holders[0].served = True
        self._stage = stages.stop % self._stages
        if entry.complete:
            del self._queue[entry]

    def _release(self, sequence: Sequence, placements: Iterable[Placement]) -> None:
        held = self._held[sequence]
        for placement in placements:
            self.store.release(sequence, entry := held.pop(placement))
            if not (entry.holders or entry.complete):
                if entry is next(iter(self._queue)):
                    self._stage = 0
                del self._queue[entry]
        if not held:
            del self._held[sequence]


def _is_complete(entry: Entry | None) -> bool:
    return entry is not None and entry.complete
