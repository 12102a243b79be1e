"""A response and its events. They are dicts, typed here for the checker and the OpenAPI document."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from lockstep.router.api.common.logprobs import TokenLogprob

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: Iterable[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class MessageItem(TypedDict):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: ItemStatus
    summary: list[Any]
    content: list[ReasoningText]


class AnyCall(TypedDict):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    namespace: NotRequired[str]


class CallItem(AnyCall):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(AnyCall):
    type: Literal["custom_tool_call"]
    input: str


OutputItem = MessageItem | ReasoningItem | CallItem | CustomCallItem


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class Failure(TypedDict):
    code: str
    message: str


class Incomplete(TypedDict):
    reason: Literal["max_output_tokens"]


class Settings(TypedDict):
    """What the request set, or the value that applied in its place."""

    model: str
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    max_output_tokens: int | None
    metadata: dict[str, str]
    safety_identifier: str | None
    prompt_cache_key: str | None
    seed: int | None
    system_fingerprint: str
    previous_response_id: None
    max_tool_calls: None
    truncation: Literal["disabled"]
    store: Literal[False]
    background: Literal[False]
    service_tier: Literal["default"]


class Response(Settings):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: ItemStatus | Literal["failed"]
    incomplete_details: Incomplete | None
    error: Failure | None
    output: Iterable[OutputItem]
    usage: ResponseUsage | None


class ResponseEvent(TypedDict):
    """Its `type` decides which other fields it has."""

    type: str
    sequence_number: int
    response: NotRequired[Response]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputText | ReasoningText]
    delta: NotRequired[str]
    text: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]
    logprobs: NotRequired[Iterable[TokenLogprob]]
