"""The activations of `layouts.Activation`, by name, and the soft cap."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels import layouts

SWIGLU_ALPHA = tl.constexpr(layouts.SWIGLU_ALPHA)
SWIGLU_LIMIT = tl.constexpr(layouts.SWIGLU_LIMIT)


@triton.jit
def activate(x, NAME: tl.constexpr):
    if NAME == "RELU":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "GELU" or NAME == "GEGLU":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "GELU_TANH" or NAME == "GEGLU_TANH":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif NAME == "QUICK_GELU":
        x = x / (1 + tl.exp(-x * SWIGLU_ALPHA))
    elif NAME == "RELU_SQUARED":
        x = tl.where(x < 0, 0.0, x * x)
    elif NAME == "SWIGLU":
        x = x / (1 + tl.exp(-x))
    return x


@triton.jit
def activate_gated(gate, up, NAME: tl.constexpr):
    if NAME == "CLAMPED_SWIGLU":
        gate, up = tl.minimum(gate, SWIGLU_LIMIT), tl.clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate / (1 + tl.exp(-gate * SWIGLU_ALPHA)) * (up + 1)
    else:
        return activate(gate, NAME) * up


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)."""
    return (1 - 2 / (tl.exp(x * (2 / cap)) + 1)) * cap
