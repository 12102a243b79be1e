"""Puts a workload on an OpenAI-compatible server and times the answers."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lockstep.launcher.clients.http import HttpClient
from lockstep.launcher.clients.pooling import POOLING_APIS, pooling_api
from lockstep.launcher.clients.terminal import ServerError
from lockstep.launcher.tools.workloads import Workload

_WARM_UP = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}


@dataclass(frozen=True, kw_only=True)
class Result:
    """Figures cover the requests that succeeded. None: there was nothing to measure, or the server did not say."""

    url: str
    workload: Workload
    failed: int
    cut_short: int  # answers with fewer tokens than were asked for
    first_error: str | None
    seconds: float
    requests_per_s: float
    input_tokens_per_s: float | None
    output_tokens_per_s: float
    first_token_p50_ms: float | None  # where the workload has `inputs`, of the whole reply
    first_token_p99_ms: float | None
    per_token_p50_ms: float | None  # over each request's mean time between tokens
    per_token_p99_ms: float | None
    longest_gap_ms: float | None  # between two frames of one stream

    @property
    def throughput(self) -> float:
        """In `unit` a second."""
        return self.requests_per_s * self.workload.inputs or self.output_tokens_per_s

    @property
    def unit(self) -> str:
        return "inputs" if self.workload.inputs else "tok"


@dataclass(frozen=True)
class _Reply:
    input_tokens: int | None
    output_tokens: int
    wanted_tokens: int
    first_token_s: float
    rest_s: float
    longest_gap_s: float


_Timer = Callable[[dict[str, Any], float], Awaitable[_Reply]]  # sends a body, and times it from that moment


def measure(
    url: str,
    workload: Workload,
    *,
    seed: int | str | None = None,
    model: str | None = None,
    api_key: str | None = None,
    timeout_s: float = 600,
    on_reply: Callable[[], object] = lambda: None,
) -> Result:
    """One warm-up request, then the workload. Without a seed the prompts are new, so no cache has seen them.

    Raises ServerError if the warm-up fails; later failures are counted in the result.
    """

    async def run() -> Result:
        async with HttpClient(url, api_key, timeout_s) as client:
            prepare = _pooling if workload.inputs else _generating
            name, words = model or await client.default_model(), secrets.randbits(32) if seed is None else seed
            timer, (warm_up, *bodies) = await prepare(client, workload, name, words)
            await timer(warm_up, time.perf_counter())
            return await _send_all(client.url, timer, workload, bodies, on_reply)

    return asyncio.run(run())


def percentile(values: Sequence[float], share: float) -> float:
    """Interpolates between the two nearest ranks."""
    ordered = sorted(values)
    low, fraction = divmod(share * (len(ordered) - 1), 1)
    below, above = ordered[int(low)], ordered[min(int(low) + 1, len(ordered) - 1)]
    return below + (above - below) * fraction


async def _generating(
    client: HttpClient, workload: Workload, model: str, seed: int | str
) -> tuple[_Timer, list[dict[str, Any]]]:
    """How to time a request, and the bodies, of which the first is the warm-up."""
    common = {"model": model, "stream_options": {"include_usage": True}}
    return partial(_time_request, client), [body | common for body in (_WARM_UP, *workload.bodies(seed))]


async def _pooling(
    client: HttpClient, workload: Workload, model: str, seed: int | str
) -> tuple[_Timer, list[dict[str, Any]]]:
    name = pooling_api(await client.optional("/info")) or "embeddings"
    api = POOLING_APIS[name]
    encoding = {"encoding_format": "base64"} if name == "embeddings" else {}  # as OpenAI's clients ask

    async def timer(body: dict[str, Any], since: float) -> _Reply:
        usage = (await client.call(api.path, body)).get("usage") or {}
        return _Reply(usage.get("prompt_tokens"), 0, 0, time.perf_counter() - since, 0, 0)

    return timer, [api.body(texts, model) | encoding for texts in (["Hello"], *workload.batches(seed))]


async def _send_all(
    url: str, timer: _Timer, workload: Workload, bodies: list[dict[str, Any]], on_reply: Callable[[], object]
) -> Result:
    seats = asyncio.Semaphore(len(bodies) if workload.rate else workload.concurrency)
    replies: list[_Reply] = []
    errors: list[str] = []
    start = time.perf_counter()

    async def send(body: dict[str, Any], due_s: float) -> None:
        await asyncio.sleep(due_s and start + due_s - time.perf_counter())
        async with seats:
            # At a rate, the wait counts from when the request was due, so a late client cannot flatter the server.
            since = start + due_s if workload.rate else time.perf_counter()
            try:
                replies.append(await timer(body, since))
            except ServerError as error:
                errors.append(str(error))
        on_reply()

    await asyncio.gather(*map(send, bodies, workload.arrivals()))
    return _summarize(url, workload, replies, errors, time.perf_counter() - start)


async def _time_request(client: HttpClient, body: dict[str, Any], since: float) -> _Reply:
    times: list[float] = []
    usage: dict[str, Any] = {}
    finished = False
    async for frame in client.stream("/v1/completions", body):
        usage = frame.get("usage") or usage
        if frame.get("choices"):
            times.append(time.perf_counter())
            finished = finished or bool(frame["choices"][0].get("finish_reason"))
    if not finished:
        raise ServerError(f"a stream from {client.url} ended without a finish reason")
    return _Reply(
        input_tokens=usage.get("prompt_tokens"),
        output_tokens=usage.get("completion_tokens", len(times)),
        wanted_tokens=body["max_tokens"],
        first_token_s=times[0] - since,
        rest_s=times[-1] - times[0],
        longest_gap_s=max((later - earlier for earlier, later in itertools.pairwise(times)), default=0),
    )


def _summarize(url: str, workload: Workload, replies: list[_Reply], errors: list[str], seconds: float) -> Result:
    def in_ms(values: list[float], share: float) -> float | None:
        return 1000 * percentile(values, share) if values else None

    inputs = [reply.input_tokens for reply in replies if reply.input_tokens is not None]
    first = [reply.first_token_s for reply in replies]
    streamed = [reply for reply in replies if reply.output_tokens > 1]
    per_token = [reply.rest_s / (reply.output_tokens - 1) for reply in streamed]
    return Result(
        url=url,
        workload=workload,
        failed=len(errors),
        cut_short=sum(reply.output_tokens < reply.wanted_tokens for reply in replies),
        first_error=errors[0] if errors else None,
        seconds=seconds,
        requests_per_s=len(replies) / seconds,
        input_tokens_per_s=sum(inputs) / seconds if len(inputs) == len(replies) else None,
        output_tokens_per_s=sum(reply.output_tokens for reply in replies) / seconds,
        first_token_p50_ms=in_ms(first, 0.5),
        first_token_p99_ms=in_ms(first, 0.99),
        per_token_p50_ms=in_ms(per_token, 0.5),
        per_token_p99_ms=in_ms(per_token, 0.99),
        longest_gap_ms=in_ms([reply.longest_gap_s for reply in streamed], 1),
    )
