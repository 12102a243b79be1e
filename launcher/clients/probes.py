"""Asks one question through whichever API a server has, and reads its tokens and logprobs, or its vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.launcher.clients.http import HttpClient
from lockstep.launcher.clients.images import user_message
from lockstep.launcher.clients.pooling import POOLING_APIS, Numbers
from lockstep.launcher.clients.terminal import ServerError

_TEMPERATURE, _TOP_P = 0.8, 0.95


@dataclass(frozen=True)
class Probe:
    name: str
    prompt: str
    max_tokens: int
    seed: int | None  # None: greedy
    replica: int | None = None  # None: whichever the server chooses
    before: tuple[str, ...] = ()  # the other inputs of its request, where the model does not generate
    after: tuple[str, ...] = ()
    images: tuple[str, ...] = ()  # data URLs, which come before the prompt
    cache_salt: str | None = None

    @property
    def markdown(self) -> str:
        return "".join(f"![]({url})" for url in self.images) + self.prompt


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float | None
    id: int | None = None


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: tuple[Token, ...]  # empty where the server reports none
    numbers: Numbers = ()  # an embedding, or scores


async def ask(client: HttpClient, api: str, model: str, probe: Probe) -> Answer:
    if pooling := POOLING_APIS.get(api):
        batch = await pooling.numbers(client, model, [*probe.before, probe.prompt, *probe.after], probe.replica)
        return Answer("", (), batch[len(probe.before)])
    path, write, read = _APIS[api]
    salt = {"cache_salt": probe.cache_salt} if probe.cache_salt else {}
    reply = await client.call(path, write(probe, model) | salt, probe.replica)
    try:
        return read(reply)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ServerError(f"{client.url}{path} answered in an unknown shape; try another --api") from None


def _tgi_body(probe: Probe, _model: str) -> dict[str, Any]:
    parameters: dict[str, Any] = {"max_new_tokens": probe.max_tokens, "details": True}
    if probe.seed is not None:
        parameters |= {"do_sample": True, "seed": probe.seed, "temperature": _TEMPERATURE, "top_p": _TOP_P}
    return {"inputs": probe.markdown, "parameters": parameters}


def _openai_body(probe: Probe, model: str) -> dict[str, Any]:
    sampling = (
        {"temperature": 0} if probe.seed is None else {"seed": probe.seed, "temperature": _TEMPERATURE, "top_p": _TOP_P}
    )
    return {"model": model, "max_tokens": probe.max_tokens, **sampling}


def _completions_body(probe: Probe, model: str) -> dict[str, Any]:
    return _openai_body(probe, model) | {"prompt": probe.markdown, "logprobs": 1}


def _chat_body(probe: Probe, model: str) -> dict[str, Any]:
    return _openai_body(probe, model) | {"messages": [user_message(probe.prompt, probe.images)], "logprobs": True}


def _tgi_answer(reply: dict[str, Any]) -> Answer:
    tokens = (Token(token["text"], token["logprob"], token["id"]) for token in reply["details"]["tokens"])
    return Answer(reply["generated_text"], tuple(tokens))


def _openai_answer(reply: dict[str, Any]) -> Answer:
    choice = reply["choices"][0]
    text = choice["text"] if "text" in choice else choice["message"]["content"] or ""
    scores = choice.get("logprobs") or {}
    if scores.get("content"):  # chat's form, which some servers use for completions too
        return Answer(text, tuple(Token(entry["token"], entry["logprob"]) for entry in scores["content"]))
    return Answer(text, tuple(map(Token, scores.get("tokens") or (), scores.get("token_logprobs") or ())))


_APIS: dict[str, tuple[str, Callable[[Probe, str], dict[str, Any]], Callable[[dict[str, Any]], Answer]]] = {
    "tgi": ("/generate", _tgi_body, _tgi_answer),
    "completions": ("/v1/completions", _completions_body, _openai_answer),
    "chat": ("/v1/chat/completions", _chat_body, _openai_answer),
}
