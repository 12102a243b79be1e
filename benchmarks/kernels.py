"""Times each CPU kernel at SmolLM2-360M's shapes against the machine's limits: `python -m benchmarks.kernels`."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.limits import measure_limits
from lockstep.kernels.blocks import BlockType
from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.layouts import (
    BLOCK_TOKENS,
    Batch,
    Choices,
    Extent,
    Grouping,
    Heads,
    KvCache,
    LogitRows,
    Matrix,
    Runs,
    Weight,
    WeightFormat,
)
from lockstep.proto.sampling import Sampling

LAYERS, VOCAB = 32, 49152
HEADS = Heads(query=15, kv=5, dim=64, group=3)
MATRICES = ((1600, 960), (960, 960), (5120, 960), (960, 2560))
EXTENT = Extent(tokens=512, sequences=16, logit_rows=16, positions=8192, heads=HEADS, features=5120, vocab_size=VOCAB)


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[[], None]
    bytes_read: int = 0
    flops: int = 0


def integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def activations(ops: CpuOps, rows: int, width: int) -> Tensor:
    return ops.empty((rows, width), torch.float32).normal_()


def batch_of(sequences: int, new_tokens: int, length: int, shared: int = 0) -> Batch:
    blocks, tokens = -(-length // BLOCK_TOKENS), torch.arange(sequences * new_tokens, dtype=torch.int32)
    tables = torch.arange(sequences * blocks, dtype=torch.int32).view(sequences, blocks)
    tables[1:, : shared // BLOCK_TOKENS] = tables[0, : shared // BLOCK_TOKENS]
    return Batch(
        num_tokens=integers(len(tokens)),
        num_sequences=integers(sequences),
        token_ids=tokens,
        positions=length - new_tokens + tokens % new_tokens,
        sequences=tokens // new_tokens,
        query_starts=integers(*range(0, len(tokens) + 1, new_tokens)),
        block_tables=tables.flatten(),
        table_starts=torch.arange(sequences, dtype=torch.int32) * blocks,
    )


def four_bits(rows: int, width: int) -> Matrix:
    groups = rows, width // 32
    return Matrix(
        torch.randint(256, (rows, width // 2), dtype=torch.uint8),
        WeightFormat(torch.uint8, scaled=True, groups=Grouping(32)),
        torch.ones(rows, 1),
        group_scales=torch.ones(groups, dtype=torch.float16),
        zeros=torch.full(groups, 8, dtype=torch.uint8),
    )


def products(ops: CpuOps, dtype: torch.dtype, integer: bool = False) -> Iterator[Trial]:
    def pack(matrix: Tensor) -> Weight:
        if dtype == torch.uint8:
            return ops.pack(four_bits(*matrix.shape))
        if integer:
            return ops.pack(
                Matrix(matrix, WeightFormat(matrix.dtype, codes=dtype), equalizers=torch.ones(matrix.shape[1]))
            )
        return ops.pack(Matrix.of(matrix.to(dtype), torch.ones(len(matrix), 1) if dtype.itemsize == 1 else None))

    matrices = [torch.randn(shape) * 20 for shape in MATRICES]
    yield from layer_products(ops, "4 bits" if dtype == torch.uint8 else str(dtype), list(map(pack, matrices * LAYERS)))


def block_products(ops: CpuOps, type: BlockType) -> Iterator[Trial]:
    """Rows are lengthened to whole blocks. A byte of 27 makes an ordinary scale, and time does not follow the codes."""
    format = WeightFormat.of_blocks(type)
    rows = [torch.full((n, format.row_length(k + -k % type.form.size)), 27, dtype=torch.uint8) for n, k in MATRICES]
    yield from layer_products(ops, type.name, [ops.pack(Matrix(each, format)) for each in rows * LAYERS])


def layer_products(ops: CpuOps, name: str, weights: list[Weight]) -> Iterator[Trial]:
    """All the layers' matrices in turn, so that none stays in a cache."""
    widths = [(each.in_features, each.out_features) for each in weights[: len(MATRICES)]]
    buffers = [[activations(ops, EXTENT.tokens, width) for width in pair] for pair in widths] * LAYERS
    live, size = integers(0), LAYERS * sum(k * n for k, n in widths)

    def step() -> None:
        for weight, (x, out) in zip(weights, buffers, strict=True):
            ops.matmul(x, weight, out, live)

    read = sum(weight.data.nbytes for weight in weights)
    for rows in (1, 4, 8, 16, 64, 512):
        live[0] = rows
        yield Trial(f"matmul, {name}, {rows} rows", ops.capture(step), read, 2 * size * rows)


def attention(ops: CpuOps, sequences: int, new_tokens: int, length: int, shared: int = 0) -> Trial:
    batch, width = batch_of(sequences, new_tokens, length, shared), HEADS.query * HEADS.dim
    block = torch.randn(HEADS.kv, 2, BLOCK_TOKENS * HEADS.dim)
    shape = (batch.block_tables.numel(), *block.shape)
    codes, scales = block * 4096, torch.full((*shape[:3], BLOCK_TOKENS), 1 / 4096)
    caches = [KvCache(ops.empty(shape, torch.int16).copy_(codes), scales.clone()) for _ in range(LAYERS)]
    q, out = (activations(ops, sequences * new_tokens, width) for _ in range(2))

    def step() -> None:
        for cache in caches:
            ops.attention(q, HEADS, batch, cache, out)

    name, flops = f"attention, {sequences} x {new_tokens} rows at {length}", 4 * width * int(batch.positions.sum())
    read = len(batch.block_tables.unique()) * caches[0].data[0].nbytes
    return Trial(name + f", {shared} shared" * bool(shared), ops.capture(step), LAYERS * read, LAYERS * flops)


def bidirectional(ops: CpuOps, inputs: int, length: int, integer: bool = False) -> Trial:
    rows, width = inputs * length, HEADS.query * HEADS.dim
    qkv, out = activations(ops, rows, width + 2 * HEADS.kv * HEADS.dim), activations(ops, rows, width)
    runs = Runs(integers(*range(0, rows + 1, length)), integers(inputs))
    run = ops.capture(lambda: ops.bidirectional_attention(qkv, HEADS, runs, out, integer=integer))
    name = f"bidirectional attention, {inputs} x {length} rows" + ", int16" * integer
    return Trial(name, run, flops=4 * width * rows * length)


def sampling(ops: CpuOps, name: str, settings: Sampling, rows: int = 8) -> Trial:
    batch, zeros = batch_of(rows, 1, 1), integers(*[0] * (rows + 1))
    records = torch.tensor(np.frombuffer(settings.record, np.int32)).repeat(rows, 1)
    logit_rows = LogitRows(
        batch.sequences, zeros - 1, zeros, zeros[:, None], records, zeros, zeros, zeros.float(), batch.num_tokens
    )
    out = Choices(zeros.clone(), zeros.float(), zeros[:, None].clone(), zeros[:, None].float())
    logits, history = activations(ops, rows, VOCAB), zeros.repeat(BLOCK_TOKENS)
    run = ops.capture(lambda: ops.sample(logits, logit_rows, batch, history, zeros.clone(), out))
    return Trial(f"sample, {name}, {rows} rows", run)


def trials(ops: CpuOps) -> Iterator[Trial]:
    for codes in (torch.int16, torch.int8):
        yield from products(ops, codes, integer=True)
    for dtype in (torch.uint8, torch.bfloat16, torch.float8_e4m3fn):
        yield from products(ops, dtype)
    for type in (BlockType.Q4_0, BlockType.Q5_0, BlockType.Q8_0, BlockType.Q4_K, BlockType.Q6_K):
        yield from block_products(ops, type)
    for shape in ((1, 1, 7000), (1, 4, 2000), (16, 1, 700), (8, 1, 4100, 4000), (1, 512, 512), (1, 128, 4000)):
        yield attention(ops, *shape)
    yield from (bidirectional(ops, *shape) for shape in ((8, 60), (1, 512)))
    yield from (bidirectional(ops, 1, length, integer) for length in (1024, 4096) for integer in (False, True))
    yield sampling(ops, "greedy", Sampling())
    yield sampling(ops, "top-p", Sampling(temperature=0.8, top_p=0.95))


def median_seconds(run: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(isa: Annotated[str | None, typer.Option(help="As for --cpu-isa.")] = None) -> None:
    torch.set_num_threads(1)
    limits, cores = measure_limits(), tuple(os.sched_getaffinity(0))
    ops = CpuOps(len(cores), cores, isa)
    ops.reserve(EXTENT)
    print(f"{ops.isa} on {len(cores)} cores; limits: {limits}")
    for trial in trials(ops):
        seconds, least = median_seconds(trial.run), limits.seconds(trial.bytes_read, trial.flops)
        print(f"{trial.name:<48} {seconds * 1e3:8.2f} ms", f"{least / seconds:5.0%} of the limit" if least else "")


if __name__ == "__main__":
    typer.run(main)
