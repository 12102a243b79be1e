"""Declares latent attention in its absorbed form, in which a key or a value is never expanded for a head."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.latent import LatentCache, LatentHeads
from lockstep.kernels.layouts import Batch, Count, Weight
from lockstep.kernels.ops.base import Backend, op

Queries = Annotated[Tensor, "act[T, heads.query * heads.dim]"]
Latents = Annotated[Tensor, "act[T, heads.query * heads.latent]"]


class LatentOps(Backend):
    @op
    def store_latent(
        self,
        q: Queries,
        kv: Annotated[Tensor, "act[T, heads.row]"],
        gains: Annotated[Tensor, "f32[heads.latent]"],
        eps: float,
        rotary: Annotated[Tensor, "f32[_, heads.rope]"],
        heads: LatentHeads,
        batch: Batch,
        cache: LatentCache,
        interleaved: bool = False,
    ) -> None:
        """Rotate the queries' rope dimensions in place, and write each row of `kv`, which is not kept, to its slot.

        The latent first gets an RMS norm whose weights are `gains`, and the rest is rotated. `rope_and_store` says how,
        and what becomes of a row that is not finite.
        """

    @op
    def head_matmul(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        weight: Annotated[
            Weight,
            "weight.num_experts is not None and not weight.activation",
            "N % weight.num_experts == 0 and weight.in_features <= min(N // weight.num_experts, MAX_HEAD_DIM)",
        ],
        out: Annotated[Tensor, "act[T, weight.num_experts * weight.out_features]"],
        live: Count,
    ) -> None:
        """A row is one head for each of the weight's experts. A head of `out` is `matmul` with its own expert.

        A head of `x` may be longer than the weight's inputs, which are then its first dimensions.
        """

    @op
    def latent_attention(
        self,
        absorbed: Latents,
        q: Queries,
        heads: LatentHeads,
        batch: Batch,
        cache: LatentCache,
        out: Latents,
        scale: Annotated[float, "scale > 0"],
    ) -> None:
        """Causal attention in which a token's row is every head's key, and its latent every head's value.

        A head's query is its part of `absorbed`, then its rope dimensions in `q`. `out` overlaps neither. The CPU
        multiplies an int16 cache's codes as they are, which is about as exact as float16.

        Slots that a row does not attend to may hold NaN.
        """
