"""Declares ops on several residual streams (hyper-connections). A row holds its S streams end to end."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Count, Norm, Weight
from lockstep.kernels.ops.base import Backend, op


class StreamOps(Backend):
    @op
    def add_to_streams(
        self,
        x: Annotated[Tensor, "act[T, H]"],
        gates: Annotated[Tensor | None, "act[T, streams.size(1) // H]"],
        streams: Annotated[Tensor, "f32[T, N] strided", "N % H == 0"],
        norm: Annotated[Norm, "norm.kind == NormKind.RMS and norm.weight is not None and norm.bias is None"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """Stream s gains 2 * sigmoid(gates[s]) * x, or becomes x if there are none. `out` is each stream's norm."""

    @op
    def squeeze_streams(
        self,
        x: Annotated[Tensor, "act[T, weight.in_features]"],
        weight: Annotated[Weight, "weight.num_experts is None and not weight.activation"],
        rank: Annotated[int, "0 < rank <= weight.rows"],
        out: Annotated[Tensor, "act[T, weight.rows]"],
        live: Count,
        addend: Annotated[Tensor | None, "act[T, weight.rows]"] = None,
    ) -> None:
        """A `matmul` from many inputs to few outputs, of which the first `rank` then pass through silu.

        On a GPU, the weight has the type of the activations.
        """

    @op
    def blend_streams(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        gates: Annotated[Tensor, "act[T, N]"],
        out: Annotated[Tensor, "act[T, H]", "N % H == 0"],
        live: Count,
    ) -> None:
        """out = the sum of x * sigmoid(gates) over the streams, in order."""

    @op
    def offer_to_streams(
        self,
        queries: Annotated[Tensor, "act[T, N]"],
        keys: Annotated[Tensor, "act[T, N]"],
        value: Annotated[Tensor, "act[T, H]", "N % H == 0"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """A stream of `out` is value * sigmoid(sign(score) * sqrt(max(abs(score), 1e-6))).

        Its score is the dot product of its query and key, over sqrt(H).
        """
