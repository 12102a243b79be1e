"""Triton's interpreter, mended where it differs from a card. It needs a process of its own.

Run as a module, it is a shard.
"""

import mmap
import os
from dataclasses import replace

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from lockstep.kernels.blocks import split_blocks
from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.fp8 import to_fp8_code, widen
from lockstep.kernels.cuda.ops import CudaOps
from lockstep.kernels.latent import LatentHeads
from lockstep.kernels.layouts import Matrix, WeightFormat
from lockstep.kernels.testing.attention import AttentionShape, Scene
from lockstep.kernels.testing.catalogue import EXTENT, GROUPED, all_cases
from lockstep.kernels.testing.latent import LatentScene, LatentShape
from lockstep.kernels.testing.matmul import random_blocks
from lockstep.kernels.testing.pages import Run
from lockstep.kernels.testing.rig import Rig, require_same_bits

MAP_NORESERVE = 0x4000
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


def multiply(builder, left, right):
    """The interpreter would multiply a bfloat16's bits as an integer."""
    dtype = left.dtype.scalar
    if dtype != tl.bfloat16:
        return builder.binary_op(left, right, np.multiply)
    product = convert(left.data, dtype, tl.float32) * convert(right.data, dtype, tl.float32)
    return interpreter.TensorHandle(convert(product, tl.float32, dtype), dtype)


def call_device_function(function, *args, **kwargs):
    """The interpreter patches the whole language again at each nested call, which is most of its time."""
    if function.fn.__module__ not in patched_modules:
        patched_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*args, **kwargs)


patched_modules = set()
interpreter._convert_float = lambda data, source, target, rounding: convert(data, source, target)
interpreter.InterpreterBuilder.create_dot = fixed_order_dot
interpreter.InterpreterBuilder.create_fmul = multiply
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
    # With few multiprocessors, each program takes several turns.
    ops = CudaOps("cpu", dtype, capability, multiprocessors=3)
    ops.reserve(EXTENT)
    half = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
    next(case for case in all_cases(half) if case.name == name).check(ops)


def check_block_values(type, dtype, capability):
    """The embedding and a matmul of unit vectors both give the type's own values, rounded once.

    Returns the bytes that the weight takes, and those that its plan allows.
    """
    rig, format = Rig(CudaOps("cpu", dtype, capability, multiprocessors=3), dtype), WeightFormat.of_blocks(type)
    rig.ops.reserve(EXTENT)
    rows, inputs = 5, max(2 * type.form.size, 160)
    blocks = random_blocks(rig, type, (rows,), inputs)
    weight, expected = rig.ops.pack(Matrix(blocks, format)), split_blocks(blocks, type).weights().to(dtype)
    looked_up, picked = rig.blank(rows, inputs), torch.arange(inputs - 1, 0, -inputs // 14)
    rig.ops.embed(rig.indices(range(rows)), weight, looked_up, rig.live(rows))
    require_same_bits("packing and embedding", looked_up, expected)
    product = rig.blank(len(picked), rows)
    rig.ops.matmul(rig.matrix(torch.eye(inputs)[picked]), weight, product, rig.live(len(picked)))
    assert product.T.equal(expected[:, picked])
    return weight.data.nbytes + weight.groups.nbytes + weight.scales.nbytes, sizes.packed_bytes(rows, inputs, format)


def check_full_partials():
    """Sequences for whose partial sums there is no room are summed by one program, to the same bits."""
    results = []
    for floats in (2**20, 5 * GROUPED.query * GROUPED.dim):
        sizes.ATTENTION_PARTIAL_FLOATS = floats
        rig = Rig(CudaOps("cpu", torch.float16, multiprocessors=3), torch.float16)
        rig.ops.reserve(replace(EXTENT, heads=GROUPED))
        scene = Scene(rig, AttentionShape(GROUPED, torch.float16), [520, 515, 514])
        scene.store([Run(0, 0, 518), Run(1, 0, 514), Run(2, 0, 513)])
        sums = rig.ops.backend._scratch["attention_sums"].fill_(torch.nan)
        results.append((scene.step([Run(0, 518, 520), Run(1, 514, 515), Run(2, 513, 514)]), sums))
    require_same_bits("running out of partial sums", results[1][0], results[0][0])
    return [int(sums[:, 0, 0].isfinite().sum()) for _, sums in results]


def check_full_latent_partials():
    """Likewise, in blocks past 2**31 elements. Each program also needs a tile of the partial sums."""
    heads, results = LatentHeads(query=1, latent=16, plain=0, rope=2), []
    for partials in (2**10, 5):
        sizes.ATTENTION_PARTIAL_FLOATS = partials * heads.latent
        rig = Rig(CudaOps("cpu", torch.float16, multiprocessors=3), torch.float16)
        rig.ops.reserve(replace(EXTENT, heads=heads.extent))
        scene = LatentScene(rig, LatentShape(heads, torch.float16), [514])
        if results:
            data, skipped = far_from_the_start(scene.cache.data)
            scene.cache = replace(scene.cache, data=data)
            scene.pages.tables += skipped
            scene.pages.spare += skipped
        scene.store([Run(0, 0, 511)])
        results.append(scene.step([Run(0, 511, 514)]))
    require_same_bits("running out of partial sums", *results)


def far_from_the_start(tensor):
    """The tensor again, behind more than 2**31 elements that are never touched and so take no memory."""
    skipped = 2**31 // tensor[0].numel() + 1
    memory = mmap.mmap(-1, (skipped + len(tensor)) * tensor[0].nbytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    larger = torch.frombuffer(memory, dtype=tensor.dtype).view(-1, *tensor.shape[1:])
    larger[skipped:] = tensor
    return larger, skipped


def check_large_offsets():
    rig = Rig(CudaOps("cpu", torch.float16), torch.float16)
    rig.ops.reserve(EXTENT)
    scene = Scene(rig, AttentionShape(GROUPED, torch.float16), [20])
    near = scene.step([Run(0, 0, 20)])
    scene.reset()
    data, skipped = far_from_the_start(scene.cache.data)
    scene.cache = replace(scene.cache, data=data)
    scene.pages.tables += skipped
    scene.pages.spare += skipped
    require_same_bits("a block past 2**31 elements", scene.step([Run(0, 0, 20)]), near)

    matrix, out = rig.normal(64, 64).half(), rig.blank(1, 64)
    table = rig.ops.pack(Matrix.of(matrix))
    data, skipped = far_from_the_start(table.data)
    rig.ops.embed(rig.indices([skipped + 5]), replace(table, data=data), out, rig.live(1))
    require_same_bits("a weight's row past 2**31 elements", out[0], matrix[5])


if __name__ == "__main__":
    from lockstep.shard.__main__ import main

    main()
