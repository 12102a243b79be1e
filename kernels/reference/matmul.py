"""Weights, their matmuls and the activations."""

import torch
from torch import Tensor
from torch.nn.functional import gelu

from lockstep.kernels.blocks import split_blocks
from lockstep.kernels.layouts import FP4_VALUES, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Matrix, Weight
from lockstep.kernels.ops import Ops


class MatmulOps(Ops):
    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        values = dequantize(matrix)
        data = into.data.copy_(values) if into else values.to(self.device)
        return Weight.holding(matrix, activation, data)

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = table.data[token_ids[:n]]

    def matmul(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> None:
        n = int(live)
        product = x[:n].double() @ weight.data.T + (0 if bias is None else bias)
        out[:n] = _activate(product if addend is None else product + addend[:n], weight.activation)

    def expert_matmul(
        self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor, bias: Tensor | None = None
    ) -> None:
        for expert, matrix in enumerate(weight.data):
            tokens, choices = (expert_ids[: int(live)] == expert).nonzero(as_tuple=True)
            inputs = x[tokens, choices] if x.dim() == 3 else x[tokens]
            product = inputs.double() @ matrix.T + (0 if bias is None else bias[expert])
            out[tokens, choices] = _activate(product, weight.activation).to(out.dtype)

    def activate(self, x: Tensor, activation: Activation, live: Tensor, up: Tensor | None = None) -> None:
        n = int(live)
        x[:n] = _activate((x if up is None else torch.cat([x, up], 1))[:n].double(), activation)


def dequantize(matrix: Matrix) -> Tensor:
    """As float64."""
    format, inputs = matrix.format, torch.arange(matrix.in_features)
    if format.groups and matrix.group_scales is not None:
        codes, groups = matrix.nibbles().long(), inputs // format.groups.size
        levels = torch.tensor(FP4_VALUES)[codes] if matrix.zeros is None else codes - matrix.zeros[..., groups]
        values = levels.double() * matrix.group_scales[..., groups]
    elif format.blocks:
        values = split_blocks(matrix.values, format.blocks.type).weights().double()
    else:
        values = matrix.values.double()
    if matrix.scales is not None:
        values = values * matrix.scales[..., inputs // (format.scale_block or len(inputs))]
    return values if matrix.order is None else values.take_along_dim(matrix.order.argsort()[..., None, :], -1)


def _activate(product: Tensor, activation: Activation) -> Tensor:
    x, up = product.tensor_split(2, dim=-1) if activation.gated else (product, torch.ones(()))
    match activation:
        case Activation.RELU:
            return x.relu()
        case Activation.GELU | Activation.GEGLU:
            return gelu(x) * up
        case Activation.GELU_TANH | Activation.GEGLU_TANH:
            return gelu(x, approximate="tanh") * up
        case Activation.QUICK_GELU:
            return x * (SWIGLU_ALPHA * x).sigmoid()
        case Activation.RELU_SQUARED:
            return x.relu().square()
        case Activation.SWIGLU:
            return x * x.sigmoid() * up
        case Activation.CLAMPED_SWIGLU:
            x = x.clamp(max=SWIGLU_LIMIT)
            return x * (SWIGLU_ALPHA * x).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return x
