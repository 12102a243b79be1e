"""What the router hands its helper for one line: only what exists already, so that it costs the event loop nothing."""

from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple

from lockstep.proto.results import Ending

Outcome = Literal["written", "queue_full", "too_large", "write_failed"]


class Choice(NamedTuple):
    seed: int | None
    ids: "array[int]"
    logprobs: "array[float]"
    text: str
    finish_reason: str | None


class Sent(NamedTuple):
    url: str
    body: bytes | bytearray
    is_protobuf: bool


class Call(NamedTuple):
    id: str
    request: Sent
    reply: Sequence[bytes]  # the pieces of its JSON; none unless it was sent whole
    streamed: bool
    ending: Ending
    error: str | None
    ended_at: float  # since the epoch
    seed: int | None
    prompt_seeds: list[int]
    template_date: str | None
    provenance: dict[str, object]
    images: dict[str, str]
    choices: list[Choice]
