"""The kernels' shared cases. Nearly all of their time is compiling, so several processes take them."""

import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import torch

from benchmarks.gpu_check.scale import Finding, Setup
from lockstep.kernels.blocks import BlockType
from lockstep.kernels.layouts import Activation, Blocking, Grouping, Heads
from lockstep.kernels.ops import Ops
from lockstep.kernels.testing import attention, matmul, sampling
from lockstep.kernels.testing.catalogue import EXTENT, all_cases, standalone
from lockstep.kernels.testing.rig import Case, Mismatch

MOST_PROCESSES = 14  # each takes about 1 GiB of the GPU
COMMON_BLOCKS = (BlockType.Q4_K, BlockType.Q6_K, BlockType.Q8_0)


def check_cases(setup: Setup) -> Iterator[Finding]:
    processes = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    count, failed = len(_cases(setup)), 0
    with ProcessPoolExecutor(processes, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for problem in filter(None, pool.map(partial(_run, setup), range(count))):
            failed += 1
            yield Finding(problem, False)
    yield Finding(f"{count - failed} of {count} cases pass", not failed)


@cache
def backend(setup: Setup, dtype: torch.dtype) -> Ops:
    from lockstep.kernels.cpu.ops import CpuOps
    from lockstep.kernels.cuda.ops import CudaOps

    ops: Ops = CudaOps("cuda:0", dtype) if setup.on_gpu else CpuOps()
    ops.reserve(EXTENT)
    return ops


def _cases(setup: Setup) -> list[tuple[torch.dtype, Case]]:
    """For each 16-bit type, invariance at a real width, where every tile is used and fills up. Then the catalogue."""
    width, cases = setup.scale.large["hidden_size"], []
    rows, edges = (1, 16, 17, 64, 128, 129, 256, 512, 1000), (0, width // 8, width // 2, 2 * width)
    kv_dtypes = {dtype: dtype if setup.on_gpu else torch.int16 for dtype in (torch.bfloat16, torch.float16)}
    for dtype, kv_dtype in kv_dtypes.items():
        plain, fp8 = matmul.Storage(dtype), torch.float8_e4m3fn
        others = (
            matmul.Storage(dtype, activation=Activation.SWIGLU),
            matmul.Storage(torch.int8),
            matmul.Storage(fp8, 128),
            matmul.Storage(torch.uint8, groups=Grouping(128)),
            *(matmul.Storage(torch.uint8, blocks=Blocking(each)) for each in COMMON_BLOCKS),
        )
        layer = attention.AttentionShape(Heads(query=16, kv=4, dim=128, group=4), kv_dtype)
        for case in (
            *(
                standalone(matmul.product_by_rows, storage, rows, width, max(width, 256))
                for storage in (plain, *others)
            ),
            *(standalone(matmul.product_by_columns, each, 300, edges, width) for each in (plain, matmul.Storage(fp8))),
            standalone(attention.by_chunks, layer, 1270, 300),
            standalone(sampling.by_neighbours, EXTENT.vocab_size),
        ):
            cases.append((dtype, case))
    cases += [(torch.float16, case) for case in all_cases(kv_dtypes[torch.float16]) if " 19, " in case.name]
    return cases + [(torch.bfloat16, case) for case in all_cases(kv_dtypes[torch.bfloat16])]


def _run(setup: Setup, index: int) -> str | None:
    dtype, case = _cases(setup)[index]
    try:
        case.check(backend(setup, dtype))
    except Mismatch as error:
        return f"{case.name} in {dtype}: {error}"
    except Exception as error:
        return f"{case.name} in {dtype} raised {error!r:.300}"
    return None
