"""What the HTTP routes that embed, rerank and classify share: their options, their ranking and their reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from aiohttp import web
from pydantic import AliasChoices, Discriminator, Field, Tag
from typing_extensions import TypedDict

from lockstep.proto.results import LIST_MEMBER, PROOF_MEMBER
from lockstep.router.api.common.sampling import AtLeastOne, Count
from lockstep.router.api.common.screening import Ignored, ScreenedBody
from lockstep.router.api.headers import name_ignored, pooled_headers
from lockstep.router.http.bodies import Items, optional
from lockstep.router.http.routes import Exchange
from lockstep.router.limits import MAX_POOL_INPUTS
from lockstep.router.requests.pool_request import Input, Pair, Pooled, PoolRequest
from lockstep.router.requests.proof import Provenance, provenance

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
# A million inputs are refused before each is looked at.
Batch = Annotated[Items[T], Field(max_length=MAX_POOL_INPUTS)]


class ProvenList(TypedDict):
    """With `return_proof`, in place of a bare list."""

    list: Sequence[Any]
    lockstep: Provenance


def is_one(given: Any) -> bool:
    """A text or its token ids, as against a list of those."""
    return not isinstance(given, list) or (bool(given) and isinstance(given[0], int))


def _choose(given: Any) -> str:
    return "a batch" if not is_one(given) else "ids" if isinstance(given, list) else "a text"


Texts = Annotated[
    Annotated[str, Tag("a text")]
    | Annotated[Items[Count], Tag("ids")]
    | Annotated[Batch[str | Items[Count]], Tag("a batch")],
    Discriminator(_choose),
    Field(description="A text, its token ids, or a list of those."),
]


class PoolFields(ScreenedBody):
    refused: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("task", "input_type", "task_type"), "name one of the model's prompts in `prompt_name`"),
        **dict.fromkeys(("chat_template", "chat_template_kwargs"), "write the text, or give an `instruction`"),
        "lora_path": "name a loaded adapter in `model`",
    }

    model: str | None = optional("A name from /v1/models. Any will do without adapters or --served-model-name.")
    prompt_name: str | None = optional("One of the model's prompts, to go before each text. If unset, its default.")
    instruction: str | None = optional("A prompt of your own, in place of a named one.")
    truncate: bool | None = optional(
        "Cut an input that is too long. Without it, such an input is refused.",
        validation_alias=AliasChoices("truncate", "truncation"),
    )
    truncate_prompt_tokens: Literal[-1] | AtLeastOne | None = optional("Cut to this many tokens; -1 is all that fit.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = optional(
        "The end that is cut off. If unset, the tokenizer's, which is usually the right.",
        validation_alias=AliasChoices("truncation_direction", "truncation_side"),
    )
    cache_salt: str | None = optional("Only requests with the same salt and credentials share cached prefixes.")
    return_proof: bool | None = optional("Adds `lockstep`: the release and the fingerprint. A list moves into `list`.")

    priority: Ignored = None

    def to_request(self, inputs: Sequence[Input]) -> PoolRequest:
        most, side = self.truncate_prompt_tokens, self.truncation_direction
        return PoolRequest(
            inputs=inputs,
            model=self.model,
            cache_salt=self.cache_salt,
            prompt_name=self.prompt_name,
            prompt=self.instruction,
            truncate=bool(self.truncate or most),
            truncate_to=None if most == -1 else most,
            truncation_side=None if side is None else "left" if side.lower() == "left" else "right",
        )

    async def answer(self, exchange: Exchange, pooled: Pooled, payload: Any) -> web.StreamResponse:
        name_ignored(exchange, self.ignored())
        if self.return_proof:
            members = payload if isinstance(payload, dict) else {LIST_MEMBER: payload}
            payload = {**members, PROOF_MEMBER: provenance(pooled.weights)}
        return await exchange.answer(payload, pooled_headers(exchange, pooled))

    def served_name(self, exchange: Exchange, pooled: Pooled) -> str:
        return (self.model if pooled.weights.adapter else None) or exchange.settings.model_name


class EmbedFields(PoolFields):
    refused: ClassVar[dict[str, str]] = {
        **PoolFields.refused,
        "messages": "send the text itself",
        "late_chunking": "each text is embedded by itself",
        "return_multivector": "each text gets one vector",
        "output_dimension": "use `dimensions`",
        **dict.fromkeys(("embedding_type", "embedding_types", "output_dtype"), "vectors are float32"),
    }

    dimensions: AtLeastOne | None = optional("Keep this many leading components, before scaling to unit length.")
    normalize: bool | None = optional(
        "Scale each vector to unit length. If unset, TEI's routes do, and OpenAI's follows the model's files.",
        validation_alias=AliasChoices("normalize", "normalized", "use_activation"),
    )
    embed_dtype: Literal["float32"] | None = optional("Vectors are float32.")
    endianness: Literal["native", "little"] | None = optional("Base64 is little-endian.")

    def to_request(self, inputs: Sequence[Input]) -> PoolRequest:
        return replace(super().to_request(inputs), dimensions=self.dimensions, normalize=self.normalize)


class RerankFields(PoolFields):
    refused: ClassVar[dict[str, str]] = {**PoolFields.refused, "max_tokens_per_query": "shorten the query"}

    query: str = Field(description="What each text is scored against.")
    raw_scores: bool | None = optional("The model's logits. Without it, their sigmoid.")
    use_activation: bool | None = optional("If false, the same as `raw_scores`.")
    top_n: AtLeastOne | None = optional("Return only this many of the best.")
    max_tokens_per_doc: AtLeastOne | None = optional("Cut each text to this many tokens first.")

    def to_pairs(self, texts: Sequence[str]) -> PoolRequest:
        return replace(
            self.to_request([Pair(self.query, text) for text in texts]),
            activation="none" if self.raw_scores or self.use_activation is False else "sigmoid",
            truncate_second_to=self.max_tokens_per_doc,
        )


def ranking(scores: "NDArray[np.float32]", count: int | None = None) -> list[int]:
    """The indices of the best, best first. Of equal scores, the lower index comes first."""
    return (-scores).argsort(kind="stable")[:count].tolist()
