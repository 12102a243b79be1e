"""The shapes of the replies. They are dictionaries at run time, and what is `Iterable` is made as it is sent."""

from collections.abc import Iterable
from typing import Literal, NotRequired

from typing_extensions import TypedDict

FinishReason = Literal["stop", "length", "tool_calls"]


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage | None


class CompletionLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    top_logprobs: Iterable[dict[str, float | None] | None]
    text_offset: Iterable[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[Iterable[int]]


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
    tool_calls: list[CalledTool]


class ChoiceDetails(TypedDict):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[Iterable[int]]


class ChatChoice(ChoiceDetails):
    message: AssistantMessage


class ChatChunkChoice(ChoiceDetails):
    delta: AssistantMessage


class ChatCompletion(Envelope):
    choices: Iterable[ChatChoice]


class ChatCompletionChunk(Envelope):
    choices: list[ChatChunkChoice]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
