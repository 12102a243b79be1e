"""The replies, and the parts that they share. They are dicts, and what is `Iterable` is made as it is sent."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from lockstep.router.api.headers import served_name
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange
from lockstep.router.requests.generation import Generation, token_counts

ChoiceEnding = Literal["stop", "length", "tool_calls"]
FINISH_REASONS: dict[str | None, ChoiceEnding | None] = {
    None: None,
    "length": "length",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "tool_calls": "tool_calls",
}


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    seed: int | None
    usage: Usage | None


class PromptLogprob(TypedDict):
    logprob: float | None
    rank: int | None
    decoded_token: str


PromptLogprobs = Iterable[dict[str, PromptLogprob] | None]  # for each position, by token id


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


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: Iterable[TokenLogprob]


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


class ChoiceDetails(TypedDict):
    index: int
    seed: NotRequired[int | None]
    logprobs: ChatLogprobs | None
    finish_reason: ChoiceEnding | None
    token_ids: NotRequired[Iterable[int]]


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


def usage(generations: Sequence[Generation]) -> Usage:
    counts = token_counts(generations)
    return {
        "prompt_tokens": counts["prompt_tokens"],
        "completion_tokens": counts["generated_tokens"],
        "total_tokens": counts["prompt_tokens"] + counts["generated_tokens"],
        "prompt_tokens_details": {"cached_tokens": counts["cached_tokens"]},
    }


def closing_frames(head: Envelope, total: Usage | None) -> Iterator[bytes]:
    if total:
        yield sse.frame({**head, "choices": [], "usage": total})
    yield sse.DONE
