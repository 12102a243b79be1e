"""Sends the same seeded requests alone, again, to each replica and amid traffic, and finds where the answers part."""

import asyncio
import itertools
import random
import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace

from lockstep.launcher.clients.http import HttpClient
from lockstep.launcher.clients.images import random_image
from lockstep.launcher.clients.pooling import POOLING_APIS, pooling_api
from lockstep.launcher.clients.probes import Answer, Probe, Token, ask
from lockstep.launcher.clients.terminal import ServerError
from lockstep.launcher.clients.words import random_text

_BUSY_WAIT_S = 0.05
_BATCHES = ((0, 1), (7, 0), (13, 18))  # how many other inputs come before a probe in its request, and after it

Ask = Callable[[Probe], Awaitable[Answer]]


@dataclass
class Trial:
    probe: Probe
    alone: Answer
    repeats: list[tuple[str, Answer]] = field(default_factory=list)  # each with its circumstance

    @property
    def differing(self) -> list[tuple[str, Answer]]:
        # By repr, so that a NaN equals itself and 0.0 does not equal -0.0.
        return [(when, answer) for when, answer in self.repeats if repr(answer) != repr(self.alone)]


@dataclass(frozen=True)
class Findings:
    api: str
    trials: list[Trial]
    other_requests: int
    replicas: int
    unreached: dict[int, str]  # replicas, each with the cause


async def examine(
    client: HttpClient,
    *,
    api: str,
    model: str | None,
    seed: int,
    max_tokens: int,
    rounds: int,
    traffic: int,
    timeout_s: float,
) -> Findings:
    async with client:
        info = await client.optional("/info")
        replicas = count if isinstance(count := info.get("num_replicas"), int) else 1
        if api == "auto":
            has_generate = "max_total_tokens" in info and not await client.is_router()  # whose /generate is SGLang's
            api = pooling_api(info) or ("tgi" if has_generate else "completions")
        name = model or await client.default_model()

        async def send(probe: Probe) -> Answer:
            # Overload is no answer, so it is waited out.
            deadline = asyncio.get_running_loop().time() + timeout_s
            while True:
                try:
                    return await ask(client, api, name, probe)
                except ServerError as error:
                    if error.status != 429 or asyncio.get_running_loop().time() > deadline:
                        raise
                await asyncio.sleep(_BUSY_WAIT_S)

        rng = random.Random(seed)
        probes = _texts(rng) if api in POOLING_APIS else _probes(rng, max_tokens)
        if info.get("images"):
            probes.append(Probe("greedy, with a picture", "This shows", max_tokens, None, images=(random_image(rng),)))
        trials = [Trial(probe, await send(probe)) for probe in probes]
        for trial in trials:
            trial.repeats.append(("sent again", await send(trial.probe)))
        if api in POOLING_APIS:
            await _in_batches(send, trials, rng)
        unreached = await _on_each_replica(send, trials, replicas) if replicas > 1 else {}
        return Findings(api, trials, await _amid_traffic(send, trials, rng, rounds, traffic), replicas, unreached)


def first_differences(expected: Answer, actual: Answer) -> Iterator[str]:
    """A logprob usually moves some tokens before the text does, so both places are told."""
    for index, (was, now) in enumerate(itertools.zip_longest(expected.numbers, actual.numbers)):
        if repr(was) != repr(now):
            yield f"component {index}: {was!r} became {now!r}"
            break
    for number, (ours, theirs) in enumerate(zip(expected.tokens, actual.tokens, strict=False), 1):
        if _identity(ours) != _identity(theirs):
            break
        if repr(ours.logprob) != repr(theirs.logprob):
            yield f"token {number}, {_shown(ours)}: logprob {ours.logprob!r} became {theirs.logprob!r}"
            break
    for number, (one, other) in enumerate(itertools.zip_longest(expected.tokens, actual.tokens), 1):
        if _identity(one) != _identity(other):
            yield f"token {number}: {_shown(one, scored=True)} became {_shown(other, scored=True)}"
            return
    if expected.text != actual.text:
        pairs = itertools.zip_longest(expected.text, actual.text)
        start = next(index for index, (left, right) in enumerate(pairs) if left != right)
        yield f"character {start + 1}: {expected.text[start : start + 30]!r} became {actual.text[start : start + 30]!r}"


def _probes(rng: random.Random, max_tokens: int) -> list[Probe]:
    def story(words: int) -> str:
        return f"Words: {random_text(rng, words)}.\n\nA long story that uses all these words:\n\nThe"

    return [
        Probe("greedy", story(20), max_tokens, None),
        Probe("sampled", story(20), max_tokens, rng.randrange(2**31)),
        # Long enough to span cache blocks and prefill chunks.
        Probe("sampled, long prompt", story(300), max_tokens, rng.randrange(2**31)),
    ]


def _texts(rng: random.Random) -> list[Probe]:
    return [Probe(f"{words} words", random_text(rng, words), 1, None) for words in (5, 40, 200)]


async def _in_batches(send: Ask, trials: list[Trial], rng: random.Random) -> None:
    """A server that pads a batch to its longest input, or tiles it by its size, shows it here."""
    for trial, counts in itertools.product(trials, _BATCHES):
        before, after = (tuple(random_text(rng, rng.randint(1, 120)) for _ in range(count)) for count in counts)
        answer = await send(replace(trial.probe, before=before, after=after))
        trial.repeats.append((f"in a batch of {sum(counts) + 1}", answer))


async def _on_each_replica(send: Ask, trials: list[Trial], replicas: int) -> dict[int, str]:
    """Left to itself, the server would send every repeat to the replica that has its prefix."""
    unreached = {}
    for replica in range(replicas):
        try:
            for trial in trials:
                trial.repeats.append((f"on replica {replica}", await send(replace(trial.probe, replica=replica))))
        except ServerError as error:
            if error.status != 503:
                raise
            unreached[replica] = error.reason
    return unreached


async def _amid_traffic(send: Ask, trials: list[Trial], rng: random.Random, rounds: int, clients: int) -> int:
    """Other clients send requests of mixed sizes for as long as any probe runs. Returns how many they sent."""
    probing = True
    sent = 0

    async def disturb() -> None:
        nonlocal sent
        while probing:
            length = rng.randint(1, trials[0].probe.max_tokens)
            sent += 1
            await send(Probe("other", random_text(rng, rng.randint(4, 100)), length, rng.choice([None, sent])))

    async def repeat(trial: Trial) -> None:
        if trial.probe.images:  # a repeat would otherwise find the picture in the cache, and never encode it again
            unseen = replace(trial.probe, cache_salt=secrets.token_hex(8))
            trial.repeats.append(("encoded again amid traffic", await send(unseen)))
        for _ in range(rounds):
            trial.repeats.append(("amid traffic", await send(trial.probe)))

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(clients):
                tasks.create_task(disturb())
            await asyncio.wait([tasks.create_task(repeat(trial)) for trial in trials])
            probing = False
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return sent


def _identity(token: Token | None) -> tuple[int | None, str] | None:
    return None if token is None else (token.id, token.text)


def _shown(token: Token | None, scored: bool = False) -> str:
    if token is None:
        return "the end"
    details = [f"id {token.id}"] * (token.id is not None) + [f"logprob {token.logprob!r}"] * scored
    return f"{token.text!r} ({', '.join(details)})" if details else repr(token.text)
