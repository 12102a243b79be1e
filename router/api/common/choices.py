"""A choice's ending and a request's usage, as OpenAI's and vLLM's clients read them."""

from collections.abc import Iterable, Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from lockstep.router.api.common.logprobs import ChatLogprobs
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


class ChoiceDetails(TypedDict):
    index: int
    seed: NotRequired[int | None]
    logprobs: ChatLogprobs | None
    finish_reason: ChoiceEnding | None
    token_ids: NotRequired[Iterable[int]]


def usage(generations: Sequence[Generation]) -> Usage:
    counts = token_counts(generations)
    return {
        "prompt_tokens": counts["prompt_tokens"],
        "completion_tokens": counts["generated_tokens"],
        "total_tokens": counts["prompt_tokens"] + counts["generated_tokens"],
        "prompt_tokens_details": {"cached_tokens": counts["cached_tokens"]},
    }
