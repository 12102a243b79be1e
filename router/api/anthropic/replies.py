"""A message and its events. They are dicts, typed here for the checker and the OpenAPI document."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class SaidText(TypedDict):
    type: Literal["text"]
    text: str


class Thought(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any


ContentBlock = SaidText | Thought | ToolUse


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    """The prompt is `input_tokens` plus `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Ending(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: Iterable[ContentBlock]
    usage: MessageUsage
    seed: int | None


class MessageEvent(TypedDict):
    """Its `type` decides which other fields it has."""

    type: str
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[dict[str, str | None]]
    usage: NotRequired[MessageUsage]


class TokenCount(TypedDict):
    input_tokens: int
