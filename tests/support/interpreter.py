"""Triton's interpreter, mended where it differs from a card. It needs a process of its own.

Run as a module, it is a shard.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from lockstep.kernels.cases.catalogue import EXTENT, all_cases
from lockstep.kernels.cuda.fp8 import to_fp8_code, widen
from lockstep.kernels.cuda.ops import CudaOps

TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def convert(data, source, target):
    """The interpreter's own conversions truncate to bfloat16 and lose fp8's subnormals."""
    values = torch.from_numpy(data.copy().reshape(-1).view(np.uint8)).view(TORCH_TYPES[source]).to(TORCH_TYPES[target])
    return values.view(torch.uint8).numpy().view(interpreter._get_np_dtype(target)).reshape(data.shape)


def fixed_order_dot(builder, a, b, accumulator, *_):
    """NumPy's order follows the tile's shape. A card's follows the inner index alone, and so does this one's."""
    left, right = (convert(operand.data, operand.dtype.scalar, tl.float32) for operand in (a, b))
    total = accumulator.data.copy()
    for inner in range(len(right)):
        total += left[:, inner, None] * right[inner]
    return interpreter.TensorHandle(total, tl.float32)


def call_device_function(function, *args, **kwargs):
    """The interpreter patches the whole language again at each nested call, which is most of its time."""
    if function.fn.__module__ not in patched_modules:
        patched_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*args, **kwargs)


patched_modules = set()
interpreter._convert_float = lambda data, source, target, rounding: convert(data, source, target)
interpreter.InterpreterBuilder.create_dot = fixed_order_dot
interpreter.InterpretedFunction.__call__ = call_device_function
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
np.seterr(all="ignore")  # masked lanes divide by zero and subtract infinities
torch.set_num_threads(1)


@triton.jit
def _recode(values, codes, widened, MANTISSA_BITS: tl.constexpr, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    code = to_fp8_code(tl.load(values + places), MANTISSA_BITS)
    tl.store(codes + places, code)
    tl.store(widened + places, widen(code))


def recode(values, mantissa_bits):
    """The fp8 codes of a power of two of floats, and what those codes mean as e4m3."""
    codes, widened = torch.empty(len(values), dtype=torch.uint8), torch.empty(len(values))
    _recode[(1,)](torch.tensor(values), codes, widened, mantissa_bits, len(values))
    return codes.tolist(), widened.tolist()


def check_case(name, dtype, capability):
    ops = CudaOps("cpu", dtype, capability)
    ops.reserve(EXTENT)
    half = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
    next(case for case in all_cases(half) if case.name == name).check(ops)


if __name__ == "__main__":
    from lockstep.shard.__main__ import main

    main()
