"""The shapes of the replies. They are plain dictionaries at run time."""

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
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]


class Completion(Envelope):
    choices: list[CompletionChoice]


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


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
    token_ids: NotRequired[list[int]]


class ChatChoice(ChoiceDetails):
    message: AssistantMessage


class ChatChunkChoice(ChoiceDetails):
    delta: AssistantMessage


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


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
