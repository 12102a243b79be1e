"""Embeds, reranks and classifies: turns a request's inputs into the engine's pool jobs, and gathers their vectors."""

import asyncio
import importlib
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from lockstep.proto.settings import RouterSettings
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.messages import Job
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import InvalidField
from lockstep.router.limits import MAX_POOL_INPUTS
from lockstep.router.requests.admission import Admission
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.gathering import Gathering
from lockstep.router.requests.pool_inputs import PoolInputs, TemplatedInputs
from lockstep.router.requests.pool_request import Pooled, PoolRequest
from lockstep.router.requests.prompts import Prompts
from lockstep.router.requests.request import Request
from lockstep.router.requests.streams import Streams
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.validation import check_text
from lockstep.router.scheduling.sequence import Pooling
from lockstep.router.text.inputs import Encoded
from lockstep.router.text.loading import ModelText

# A slice is tokenized in one call, for which another request's text may have to wait.
_LEAST_SLICE_CHARS, _MOST_SLICE_CHARS = 2 << 10, 16 << 10
_INPUT_CHARS = 16  # even an empty input takes as long as that many
_INPUT_BYTES = 256  # beside its ids and its vector


@dataclass
class Pooler:
    _settings: RouterSettings
    _text: ModelText
    _fleet: Fleet
    _admission: Admission
    _prompts: Prompts
    _catalog: Catalog
    _streams: Streams
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    async def run(self, ticket: Ticket, request: PoolRequest) -> Pooled:
        """Admits the request, and waits for all its vectors. Raises RequestError.

        No input is computed until every one is known to fit.
        """
        from lockstep.router.requests import vectors  # see `import_libraries`

        info, named = self._prompts.info, Request(kind="pool", model=request.model)
        self._admission.admit(ticket, [named])
        _check(request, info)
        inputs = self._inputs(request)
        width = _width(request, info)
        ticket.hold.reserve(len(request.inputs) * (_INPUT_BYTES + 4 * width))
        encoded, skipped = await self._encode(ticket, inputs, len(request.inputs)), await inputs.skipped_rows()
        await self._catalog.wait_for([named])
        weights, number = self._catalog.weights(self._catalog.slot_of(named)), next(self._numbers)
        scope = "" if info.task.encoder else ticket.caller.cache_scope(request.cache_salt)
        jobs = (
            Job(
                kind="pool",
                prompt=each.ids,
                pooling=Pooling(number, each.types, 0 if isinstance(given, list) else min(skipped, len(each.ids) - 1)),
                weights=weights,
                cache_scope=scope,
                wanted_replica=ticket.wanted_replica,
            )
            for given, each in zip(request.inputs, encoded, strict=True)
        )
        counts = [len(each.ids) for each in encoded]
        gathering = Gathering(self._fleet, info, number, jobs, counts, width, weights)
        self._streams.gather(ticket, gathering)
        await gathering.ended.wait()
        if ticket.error:
            raise ticket.error
        return Pooled(
            vectors=await vectors.finish(gathering.floats, width, request, info.task),
            token_counts=counts,
            weights=weights,
            replicas=sorted(gathering.replicas),
            summary=gathering.summary(ticket.arrived_at),
        )

    async def text_of(self, ticket: Ticket, text: str, prompt_name: str | None) -> tuple[str, bool]:
        """What is tokenized for that input, and whether the tokenizer adds its special tokens."""
        check_text(text)
        whole = await self._inputs(PoolRequest(inputs=[text], prompt_name=prompt_name)).text_of([text])
        ticket.hold.reserve(sys.getsizeof(whole))
        return whole, not self._prompts.info.task.chat

    def _inputs(self, request: PoolRequest) -> PoolInputs:
        return (TemplatedInputs if self._prompts.info.task.chat else PoolInputs)(request, self._text, self._prompts)

    async def _encode(self, ticket: Ticket, inputs: PoolInputs, count: int) -> list[Encoded]:
        """Slices go to the workers side by side and are taken in order, so the first bad input is the one named."""
        slices = list(_slices(list(map(inputs.chars, range(count))), self._settings.validation_workers))
        if len(slices) == 1:  # a task would cost a short query a round of the event loop
            return _held(ticket, await inputs.encode(*slices[0]))
        encoded: list[Encoded] = []
        tasks = (asyncio.create_task(inputs.encode(*each)) for each in slices)
        underway = deque(itertools.islice(tasks, self._settings.validation_workers))
        try:
            while underway:
                encoded += _held(ticket, await underway.popleft())
                underway.extend(itertools.islice(tasks, 1))
        finally:
            for task in underway:
                if not task.cancel():
                    task.exception()  # only the first refusal is reported
        return encoded


def import_libraries() -> None:
    """NumPy, which a model that generates is spared. Its matmuls go unused, so they get no threads."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    importlib.import_module("lockstep.router.requests.vectors")


def _check(request: PoolRequest, info: FleetInfo) -> None:
    if not request.inputs:
        raise InvalidField("`inputs` cannot be empty")
    if (count := len(request.inputs)) > MAX_POOL_INPUTS:
        raise InvalidField(f"`inputs` must have at most {MAX_POOL_INPUTS} items; send them in parts. Given: {count}")
    for name in ("truncate_to", "truncate_second_to"):
        if (most := getattr(request, name)) is not None and most < 1:
            raise InvalidField(f"`{name}` must be strictly positive")
    if request.dimensions is not None and not 0 < request.dimensions <= info.vector_width:
        raise InvalidField(f"`dimensions` must be from 1 to the model's {info.vector_width}")


def _width(request: PoolRequest, info: FleetInfo) -> int:
    """How many leading floats of each vector the reply is made from."""
    return request.dimensions or min(
        (request.normalize and info.task.dimensions) or info.vector_width, info.vector_width
    )


def _slices(sizes: list[int], workers: int) -> Iterator[tuple[range, int]]:
    """Runs of inputs, with the characters of each run."""
    enough = min(max(sum(sizes) // workers, _LEAST_SLICE_CHARS), _MOST_SLICE_CHARS)
    start = chars = 0
    for index, size in enumerate(sizes):
        chars += size + _INPUT_CHARS
        if chars >= enough or index + 1 == len(sizes):
            yield range(start, index + 1), chars
            start, chars = index + 1, 0


def _held(ticket: Ticket, encoded: list[Encoded]) -> list[Encoded]:
    ticket.hold.reserve(sum(each.ids.itemsize * len(each.ids) + len(each.types) for each in encoded))
    return encoded
