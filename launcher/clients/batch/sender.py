"""Keeps a server full from a stream of requests of any length, and hands the outcomes back in order."""

import asyncio
import contextlib
import random
import resource
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from lockstep.launcher.clients.batch import results
from lockstep.launcher.clients.batch.requests import POOLING_URLS, BadLine, BatchRequest
from lockstep.launcher.clients.http import HttpClient
from lockstep.launcher.clients.terminal import ServerError
from lockstep.proto.results import Replay, StoredResponse, StoredResult
from lockstep.proto.sealed import CARRIER_URL, seal

_MAX_WAITING_BYTES = 32 << 20  # of outcomes that are ready before an earlier one
_MAX_SENT_CHARS = 64 << 20  # of the requests in flight, which pictures make large
_OUTCOME_BYTES = 256  # besides its text
_DEFAULT_CONCURRENCY = 64  # for a server that does not tell its limit
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.02, 1.0
_TRIES = 3  # of a request that fails on a healthy server
_HEALTH_INTERVAL_S = 1.0
_SEED_BITS = 52  # programs that read every JSON number as a double keep it exact
_THE_REQUESTS_FAULT = (400, 413, 422)

Job = TypeVar("Job")


@dataclass(frozen=True)
class Outcome:
    kind: str
    text: bytes = b""


class Refused(Exception):
    """Only this request is at fault, so the others go on."""

    def __init__(self, code: str, error: ServerError) -> None:
        super().__init__(error.reason)
        self.code = code
        self.response = StoredResponse(status_code=error.status, body=error.body) if error.status else None


class Sender:
    def __init__(
        self, url: str, api_key: str | None, timeout_s: float, concurrency: int | None, model: str | None = None
    ) -> None:
        """`model` is the one that a router is asked for, whatever a request names."""
        # An answer can take any time, so it is the server's health that has a deadline.
        self._client = HttpClient(url, api_key, None, keep_alive=True)
        self._timeout_s = timeout_s
        self._concurrency = concurrency
        self._model = model
        self._routed_models: list[str] | None = None  # None: no router is in front

    async def answer(self, request: BatchRequest, seed: Any = None, template_date: str | None = None) -> StoredResult:
        """The seed and the date are for a request that has none of its own. Raises as `call` does."""
        if request.url in POOLING_URLS:
            seed = None
        elif (own := results.own_seed(request)) is not None:
            seed = own
        elif seed is None:
            seed = secrets.randbits(_SEED_BITS)
        reply = await self.call(request.url, results.pinned_body(request, seed, template_date))
        return results.success(request, seed, reply)

    async def call(self, url: str, body: dict[str, Any], replay: Replay | None = None) -> dict[str, Any]:
        """Raises Refused where only this request is at fault, and ServerError where all would fail."""
        if replay or self._routed_models is not None:
            url, body = CARRIER_URL, seal(url, body, replay, self._routed_model(body))
        tries, wait_s = 0, _FIRST_WAIT_S
        while True:
            try:
                return await self._client.call(url, body)
            except ServerError as error:
                # Where the address is right, a 404 is about the model that the request names.
                if error.status in _THE_REQUESTS_FAULT or (error.status == 404 and await self._lists_models()):
                    raise Refused("invalid_request", error) from None
                if error.status and error.status < 500 and error.status not in (408, 424, 429):
                    raise
                if error.status != 429 and await self._trouble() is None and (tries := tries + 1) == _TRIES:
                    raise Refused("server_error", error) from None
            await asyncio.sleep(random.uniform(wait_s / 2, wait_s))
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    async def each(
        self,
        jobs: Iterable[tuple[BatchRequest | BadLine, Job]],
        work: Callable[[Job], Awaitable[Outcome]],
        emit: Callable[[Outcome], None],
        tick: Callable[[str | None], None],
    ) -> None:
        """Does each job, whose request says how much of the server it takes. `tick` hears of trouble, or None."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a connection for each request
        try:
            async with self._client, asyncio.TaskGroup() as tasks:
                capacity = await self._meet()
                watching = tasks.create_task(self._watch(tick))
                weighed = ((_weight(request, capacity), job) for request, job in jobs)
                await _in_order(weighed, capacity, work, emit, tasks)
                watching.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _routed_model(self, body: dict[str, Any]) -> str:
        """A router may list neither a worker's aliases nor its adapters."""
        listed = self._routed_models or ["tgi"]
        return self._model or (body["model"] if body.get("model") in listed else listed[0])

    async def _meet(self) -> int:
        """Learns whether it is a router, and gives how many choices it takes at once."""
        try:
            async with asyncio.timeout(self._timeout_s):
                info = await self._client.optional("/info")
                if await self._client.is_router():
                    self._routed_models = await self._client.models()
        except TimeoutError:
            raise ServerError(f"{self._client.url} did not answer within {self._timeout_s:g} s") from None
        match info:
            case {"max_concurrent_requests": int(each), "num_replicas": int(replicas)}:
                return self._concurrency or each * replicas
        return self._concurrency or _DEFAULT_CONCURRENCY

    async def _lists_models(self) -> bool:
        return "data" in await self._client.optional("/v1/models")

    async def _trouble(self) -> str | None:
        """Why the server cannot answer anything just now."""
        try:
            async with asyncio.timeout(self._timeout_s):  # Python 3.11's `wait_for` can swallow a cancellation
                await self._client.call("/health")
        except TimeoutError:
            return f"{self._client.url} does not answer"
        except ServerError as error:
            if error.status is None or error.status >= 500:
                return str(error)
        return None

    async def _watch(self, tick: Callable[[str | None], None]) -> None:
        healthy_at = time.monotonic()
        while True:
            await asyncio.sleep(_HEALTH_INTERVAL_S)
            if (trouble := await self._trouble()) is None:
                healthy_at = time.monotonic()
            elif time.monotonic() - healthy_at > self._timeout_s:
                raise ServerError(f"gave up after {self._timeout_s:g} s (--timeout): {trouble}")
            tick(trouble)


async def _in_order(
    jobs: Iterable[tuple[int, Job]],
    capacity: int,
    work: Callable[[Job], Awaitable[Outcome]],
    emit: Callable[[Outcome], None],
    tasks: asyncio.TaskGroup,
) -> None:
    """A slow job holds up the others only once the outcomes behind it have filled their share of memory."""
    places: deque[list[Outcome]] = deque()
    running = waiting_bytes = 0
    changed = asyncio.Event()

    async def do(weight: int, job: Job, place: list[Outcome]) -> None:
        nonlocal running, waiting_bytes
        place.append(outcome := await work(job))
        running -= weight
        waiting_bytes += len(outcome.text) + _OUTCOME_BYTES
        while places and places[0]:
            emit(outcome := places.popleft()[0])
            waiting_bytes -= len(outcome.text) + _OUTCOME_BYTES
        changed.set()

    for weight, job in jobs:
        while running and (running + weight > capacity or waiting_bytes > _MAX_WAITING_BYTES):
            changed.clear()
            await changed.wait()
        running += weight
        places.append([])
        tasks.create_task(do(weight, job, places[-1]))
    while places:
        changed.clear()
        await changed.wait()


def _weight(request: BatchRequest | BadLine, capacity: int) -> int:
    """Its share of the server's concurrent requests, or of the characters in flight if that is larger."""
    chars = request.chars if isinstance(request, BatchRequest) else 0
    return max(_choices(request), capacity * chars // _MAX_SENT_CHARS)


def _choices(request: BatchRequest | BadLine) -> int:
    """How many of the server's concurrent requests it takes. The server is the judge of a body that makes no sense."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        body = request.body  # type: ignore[union-attr]
        prompt, body = body.get("prompt"), body.get("parameters") or body
        prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
        return prompts * max(int(body.get("n") or 1), int(body.get("best_of") or 1), 1)
    return 1
