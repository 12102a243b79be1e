"""The one request type behind every API, and the tokens that come back for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lockstep.proto.sampling import Sampling
from lockstep.router.engine.messages import Kind
from lockstep.router.images.sent import Placed
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.stops import StopMatcher, Stops

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True)
class Loop:
    """A run of tokens, of any of these sizes, that comes `count` times in a row."""

    sizes: range
    count: int


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, as the client put it. Admission checks every range, so an API only translates."""

    kind: Kind = "generate"
    prompt: str | tuple[int, ...] = ""
    images: Placed = ()  # in a text. A chat's prompt has the template's marker at each offset
    model: str | None = None  # the model's name or an adapter's
    adapter_id: str | None = None  # only an adapter's
    cache_salt: str | None = None
    choices: int = 1  # each is a sequence of its own, with a seed of its own
    add_special_tokens: bool = True
    truncate: int | None = None
    truncate_end: bool = False  # True: the prompt's first tokens are kept, and not its last
    max_new_tokens: int | None = None  # None: all that fits
    sampling: Sampling = field(default_factory=Sampling)  # admission fills in its seed, prompt length and watermark
    seed: int | None = None
    watermark: bool = False
    stop: tuple[str, ...] = ()
    find_stops: Callable[[Sequence[str]], Stops] = StopMatcher  # a chat's looks only in the answer
    keep_stop_text: bool = True  # False: hold back what may begin a stop string, and cut the text before a match
    stop_ids: frozenset[int] = frozenset()  # each ends the text as an EOS does
    stop_loop: Loop | None = None
    show_stop: bool = False  # a text that was cut still ends with its stop string or stop token
    keep_special_text: bool = False  # True: special tokens other than EOS are released as text
    marker_ids: frozenset[int] = frozenset()  # special tokens that are released in any case, for a chat's parser
    continues_prompt: bool = True  # False: the output is a text of its own, whose first word has no padding space
    ignore_eos: bool = False
    grammar: Grammar | None = None
    allowed_ids: tuple[int, ...] = ()  # empty: all
    bad_words: tuple[str, ...] = ()
    prompt_logprobs: bool = False
    return_proof: bool = False  # the reply says what replays it


@dataclass(slots=True)
class DecodedToken:
    """A token of the output or the prompt, or one of the likeliest at its position."""

    id: int
    text: str  # decoded in context; empty while a character is incomplete
    logprob: float | None  # None for a prompt's first token
    special: bool
    top: tuple["DecodedToken", ...] = ()
    # Of generated tokens only.
    released: str = ""  # what it adds to the answer's text: no special tokens, and nothing that is held back
    finish_reason: FinishReason | None = None
