"""The kernels by themselves: the shared cases, and products against cuBLAS."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.gpu_check.scale import Finding, Setup
from lockstep.kernels.ops import Ops
from lockstep.kernels.testing import matmul
from lockstep.kernels.testing.catalogue import EXTENT, all_cases, standalone
from lockstep.kernels.testing.rig import Case, Mismatch

CUBLAS_SHARE = 0.85
CUBLAS_FROM_ROWS = 256
REPEATS = 10


def check_cases(setup: Setup) -> Iterator[Finding]:
    """The catalogue in bfloat16; then, for each 16-bit type, invariance at a real width, where tiles fill up."""
    width = setup.scale.large["hidden_size"]
    for dtype in (torch.bfloat16, torch.float16):
        cases = all_cases(dtype) if dtype == torch.bfloat16 else []
        for storage in map(matmul.Storage, (dtype, torch.float8_e4m3fn)):
            cases += [
                standalone(matmul.product_by_rows, storage, (1, 16, 17, 128, 129, 1100), width, width),
                standalone(matmul.product_by_columns, storage, 300, (0, width // 8, width // 2, 2 * width), width),
            ]
        failures = list(_failures(cases, _backend(setup, dtype)))
        yield from failures
        yield Finding(f"{len(cases) - len(failures)} of {len(cases)} cases pass in {dtype}", not failures)


def check_products(setup: Setup) -> Iterator[Finding]:
    ops, config = _backend(setup, torch.bfloat16), setup.scale.large
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    for outputs, inputs in [(hidden * 3 // 2, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]:
        matrix = torch.randn(outputs, inputs, device=ops.device).to(ops.activation_dtype)
        weight = ops.pack(matrix.cpu())
        for rows in setup.scale.product_rows:
            x = torch.randn(rows, inputs, device=ops.device).to(ops.activation_dtype)
            out, live = x.new_empty(rows, outputs), torch.tensor([rows], dtype=torch.int32, device=ops.device)
            ours = _seconds(partial(ops.matmul, x, weight, out, live), ops)
            theirs = _seconds(partial(torch.matmul, x, matrix.T, out=out), ops)
            rate = f"{2 * rows * outputs * inputs / ours / 1e12:.1f} TFLOP/s"
            verdict = theirs / ours >= CUBLAS_SHARE if setup.on_card and rows >= CUBLAS_FROM_ROWS else None
            yield Finding(f"{rows} x {inputs} by {outputs}: {rate}, {theirs / ours:.0%} of torch.matmul", verdict)


def measure_bandwidth(setup: Setup) -> float:
    """Bytes a second: the better of reading and of copying."""
    ops = _backend(setup, torch.bfloat16)
    source, target = torch.ones(2, setup.scale.bandwidth_bytes // 4, device=ops.device)
    return source.nbytes * max(1 / _seconds(source.sum, ops), 2 / _seconds(partial(target.copy_, source), ops))


def _backend(setup: Setup, dtype: torch.dtype) -> Ops:
    from lockstep.kernels.cpu.ops import CpuOps
    from lockstep.kernels.cuda.ops import CudaOps

    ops: Ops = CudaOps("cuda:0", dtype) if setup.on_card else CpuOps()
    ops.reserve(EXTENT)
    return ops


def _failures(cases: list[Case], ops: Ops) -> Iterator[Finding]:
    for case in cases:
        try:
            case.check(ops)
        except Mismatch as error:
            yield Finding(f"{case.name}: {error}", False)
        except Exception as error:
            yield Finding(f"{case.name} raised {error!r:.300}", False)


def _seconds(work: Callable[[], object], ops: Ops) -> float:
    """The best of a few rounds. On a card they are graphs, so that the time to launch from Python is left out."""

    def repeat() -> None:
        for _ in range(REPEATS):
            work()

    repeat()
    run = ops.capture(repeat) if ops.device.type == "cuda" else repeat
    synchronize, rounds = torch.get_device_module(ops.device).synchronize, []
    for _ in range(5):
        synchronize()
        started = time.perf_counter()
        run()
        synchronize()
        rounds.append(time.perf_counter() - started)
    return min(rounds) / REPEATS
