"""The replies, and the parts that they share. They are dicts, and what is `Iterable` is made as it is sent."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from lockstep.router.api.common.choices import ChoiceDetails, ChoiceEnding, Usage
from lockstep.router.api.common.logprobs import PromptLogprobs
from lockstep.router.api.headers import served_name
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    seed: int | None
    usage: Usage | None


class CompletionLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    top_logprobs: Iterable[dict[str, float | None] | None]
    text_offset: Iterable[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    seed: NotRequired[int | None]
    logprobs: CompletionLogprobs | None
    finish_reason: ChoiceEnding | None
    token_ids: NotRequired[Iterable[int]]
    prompt_token_ids: NotRequired[Iterable[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Envelope):
    choices: Iterable[CompletionChoice]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class CalledTool(TypedDict):
    """In a stream, a call's first piece has all of these, and later ones only `index` and more `arguments`."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[CalledTool]


class ChatChoice(ChoiceDetails):
    message: AssistantMessage


class ChatChunkChoice(ChoiceDetails):
    delta: AssistantMessage


class ChatCompletion(Envelope):
    choices: Iterable[ChatChoice]
    prompt_token_ids: NotRequired[Iterable[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatCompletionChunk(Envelope):
    choices: list[ChatChunkChoice]
    prompt_token_ids: NotRequired[Iterable[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: NotRequired[str]  # of an adapter
    system_fingerprint: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


def envelope(exchange: Exchange, kind: str) -> Envelope:
    return {
        "id": exchange.ticket.id,
        "object": kind,
        "created": int(time.time()),
        "model": served_name(exchange),
        "system_fingerprint": exchange.ticket.fingerprint,
        "seed": exchange.ticket.seed,
        "usage": None,
    }


def closing_frames(head: Envelope, total: Usage | None) -> Iterator[bytes]:
    if total:
        yield sse.frame({**head, "choices": [], "usage": total})
    yield sse.DONE
