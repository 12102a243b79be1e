"""The one request type behind every API, and what comes back for it."""

from dataclasses import dataclass, field
from typing import Literal

from lockstep.proto.sampling import Sampling

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True)
class Grammar:
    kind: Literal["regex", "json_schema", "lark"]
    source: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """As the client put it. `Service.start` checks every range, so an API only translates."""

    prompt: str | tuple[int, ...]
    add_special_tokens: bool = True
    truncate: int | None = None
    max_new_tokens: int | None = None  # None: all that fits
    sampling: Sampling = field(default_factory=Sampling)  # admission fills in its seed, prompt length and watermark
    seed: int | None = None
    watermark: bool = False
    stop: tuple[str, ...] = ()
    keep_stop_text: bool = True  # False: hold back what may begin a stop string, and cut the text before a match
    keep_special_text: bool = False  # True: special tokens other than EOS stay in `Output.text`
    ignore_eos: bool = False
    grammar: Grammar | None = None
    prompt_logprobs: bool = False


@dataclass(slots=True)
class Token:
    id: int
    text: str  # decoded in context; empty while a character is incomplete
    logprob: float | None  # None for a prompt's first token
    special: bool
    top: tuple["Token", ...] = ()


@dataclass(slots=True)
class Output:
    """One generated token. Joined, the `text` of a generation's outputs is its whole text."""

    token: Token
    text: str  # what this token releases: no special tokens, nothing held back
    finish_reason: FinishReason | None = None
