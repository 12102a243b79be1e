"""The one request type behind every API that embeds, reranks or classifies, and what comes back for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from lockstep.router.engine.messages import Weights
from lockstep.router.observability.metrics import Summary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Pair(NamedTuple):
    """A query and a document, or a premise and a hypothesis."""

    first: str
    second: str


Input = str | Pair | list[int]  # ids are taken as they are: no prompt or special token joins them


@dataclass(frozen=True, kw_only=True)
class PoolRequest:
    """As the client put it. `Pooler` checks every range and limit, so an API only translates."""

    inputs: Sequence[Input]
    model: str | None = None  # the model's name or an adapter's
    cache_salt: str | None = None
    prompt_name: str | None = None  # None: the model's default prompt, if it has one
    prompt: str | None = None  # in place of a named one. For a decoder that reranks, the instruction
    truncate: bool = False  # False: an overlong input is refused
    truncate_to: int | None = None  # truncates, and to fewer tokens than the model takes
    truncate_second_to: int | None = None  # a pair's second text is cut to this many tokens first
    truncation_side: Literal["left", "right"] | None = None  # the end that is cut off. None: the tokenizer's
    dimensions: int | None = None  # of an embedding, the first so many
    normalize: bool | None = None  # None: as the model's files say
    activation: Literal["none", "sigmoid", "softmax"] | None = None  # of a classifier's logits. None: the model's


@dataclass(frozen=True, kw_only=True)
class Pooled:
    vectors: "NDArray[np.float32]"  # C-contiguous; for each input in order, its embedding or its score for each label
    token_counts: Sequence[int]  # of each input, as it was computed
    weights: Weights
    replicas: Sequence[int]  # those that computed it
    summary: Summary  # its times, and the tokens of all inputs
