"""The GPU's limits, and the matmuls of the large model's layer against cuBLAS."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_check.cases import COMMON_BLOCKS, backend
from benchmarks.gpu_check.scale import Finding, Setup
from lockstep.kernels.layouts import Grouping, Matrix, WeightFormat
from lockstep.kernels.ops import Ops
from lockstep.kernels.testing.matmul import random_blocks
from lockstep.kernels.testing.rig import Rig

CUBLAS_SHARE = 0.85
CUBLAS_FROM_ROWS = 256
COPIES = 4  # of a weight, taken in turn so that none is read from the cache


def check_matmuls(setup: Setup) -> Iterator[Finding]:
    ops, config = backend(setup, torch.bfloat16), setup.scale.large
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    for outputs, inputs in [(hidden * 3 // 2, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]:
        matrices = torch.randn(COPIES, outputs, inputs, device=ops.device).to(ops.activation_dtype)
        plain = [ops.pack(Matrix.of(matrix)) for matrix in matrices]
        quantized = {name: [ops.pack(matrix) for _ in range(COPIES)] for name, matrix in _quantized(matrices[0], ops)}
        for rows in setup.scale.matmul_rows:
            x = torch.randn(rows, inputs, device=ops.device).to(ops.activation_dtype)
            out, live = x.new_empty(rows, outputs), torch.tensor([rows], dtype=torch.int32, device=ops.device)
            theirs, ours, *others = _seconds(
                ops,
                [partial(torch.matmul, x, matrix.T, out=out) for matrix in matrices],
                *(
                    [partial(ops.matmul, x, each, out, live) for each in copies]
                    for copies in (plain, *quantized.values())
                ),
            )
            rate = f"{2 * rows * outputs * inputs / ours / 1e12:.0f} TFLOP/s"
            shares = f"{theirs / ours:.0%} of torch.matmul; " + ", ".join(
                f"in {name} {theirs / seconds:.0%}" for name, seconds in zip(quantized, others, strict=True)
            )
            verdict = theirs / ours >= CUBLAS_SHARE if setup.on_gpu and rows >= CUBLAS_FROM_ROWS else None
            yield Finding(f"{rows} x {inputs} by {outputs}: {rate}, {shares}", verdict)


def _quantized(matrix: Tensor, ops: Ops) -> Iterator[tuple[str, Matrix]]:
    """Matrices of that shape."""
    outputs, inputs = matrix.shape
    yield "fp8", Matrix.of(matrix.to(torch.float8_e4m3fn), torch.ones(outputs, 1))
    yield "int4", _in_4_bits(outputs, inputs, ops.device)
    for type in COMMON_BLOCKS:
        if inputs % type.form.size == 0:
            blocks = random_blocks(Rig(ops, torch.float32), type, (outputs,), inputs)
            yield type.name, Matrix(blocks, WeightFormat.of_blocks(type))


def _in_4_bits(outputs: int, inputs: int, device: torch.device) -> Matrix:
    codes, zeros = (
        torch.randint(limit, (outputs, inputs // size), dtype=torch.uint8, device=device)
        for limit, size in ((256, 2), (16, 32))
    )
    format = WeightFormat(torch.uint8, scaled=True, groups=Grouping(32))
    return Matrix(codes, format, torch.ones(outputs, 1), group_scales=torch.ones_like(zeros).half(), zeros=zeros)


def measure_bandwidth(setup: Setup) -> float:
    """Bytes per second: the better of reading and of copying."""
    ops = backend(setup, torch.bfloat16)
    source: Tensor
    source, target = torch.ones(2, setup.scale.bandwidth_bytes // 4, device=ops.device)
    read, copy = _seconds(ops, [source.sum], [partial(target.copy_, source)])
    return source.nbytes * max(1 / read, 2 / copy)


def measure_flops(setup: Setup) -> float:
    """Operations per second, of torch.matmul on large matrices."""
    ops, size = backend(setup, torch.bfloat16), setup.scale.matmul_rows[-1]
    x, weight, out = torch.randn(3, size, size, device=ops.device).to(ops.activation_dtype).unbind()
    (seconds,) = _seconds(ops, [partial(torch.matmul, x, weight.T, out=out)])
    return 2 * size**3 / seconds


def _seconds(ops: Ops, *rivals: Sequence[Callable[..., object]]) -> list[float]:
    """Each rival's time for one of its calls, in the best of a few alternating rounds.

    On a GPU the calls are replayed as graphs, so that the time to launch from Python is left out.
    """

    def repeat(calls: Sequence[Callable[..., object]]) -> None:
        for call in [*calls] * COPIES:
            call()

    def time_of(run: Callable[[], None]) -> float:
        synchronize = torch.get_device_module(ops.device).synchronize
        synchronize()
        started = time.perf_counter()
        run()
        synchronize()
        return time.perf_counter() - started

    runs: list[Callable[[], None]] = [partial(repeat, calls) for calls in rivals]
    for run in runs:
        run()
    runs = [ops.capture(run) for run in runs] if ops.device.type == "cuda" else runs
    rounds = [[time_of(run) for run in runs] for _ in range(5)]
    return [min(times) / len(calls) / COPIES for calls, *times in zip(rivals, *rounds, strict=True)]
