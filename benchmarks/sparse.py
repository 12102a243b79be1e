"""Times one layer's sparse attention as the context grows: `python -m benchmarks.sparse [--device cuda]`.

The heads are Qwen4's. Queries and keys are random, so neighbouring tokens share no more of a selection than by chance.
"""

import os
import statistics
import timeit
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import torch
import typer
from torch import Tensor

from benchmarks.kernels import batch_of
from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.layouts import BLOCK_TOKENS, Batch, Extent, Heads, Indexer, KvCache
from lockstep.kernels.ops import Ops

HEADS, INDEXER = Heads(query=24, kv=2, dim=256, group=12), Indexer(num_heads=4, dim=128, ratio=4, top_k=512)
CONTEXTS = (2048, 4096, 8192, 32768)
STEPS = {"cpu": ((1, 1), (1, 64)), "cuda": ((1, 1), (32, 1), (1, 1024))}  # sequences, and the new tokens of each
EXTENT = Extent(1024, 32, 32, max(CONTEXTS), HEADS, features=1024, vocab_size=1)
LAYERS = 16  # that a single token passes through, so that their caches outgrow the processor's


def open_ops(device: str) -> Ops:
    ops: Ops
    if device == "cpu":
        cores = tuple(os.sched_getaffinity(0))
        ops = CpuOps(len(cores), cores)
    else:
        from lockstep.kernels.cuda.ops import CudaOps

        ops = CudaOps(device, torch.bfloat16)
    ops.reserve(EXTENT)
    return ops


class Layer:
    def __init__(self, ops: Ops, sequences: int, new_tokens: int, context: int) -> None:
        def noise(*shape: int) -> Tensor:
            return ops.empty(shape, ops.activation_dtype).normal_()

        batch = batch_of(sequences, new_tokens, context)
        self.ops, self.batch = ops, Batch(**{name: each.to(ops.device) for name, each in vars(batch).items()})
        tokens, blocks = sequences * new_tokens, len(batch.block_tables)
        block = noise(HEADS.kv, 2, BLOCK_TOKENS * HEADS.dim)
        self.cache = (
            KvCache(ops.empty((blocks, *block.shape), block.dtype).copy_(block))
            if block.is_cuda
            else _codes(ops, block, blocks)
        )
        self.keys = noise(blocks, BLOCK_TOKENS // INDEXER.ratio, INDEXER.dim)
        self.index_q = noise(tokens, INDEXER.num_heads * INDEXER.dim)
        self.q, self.out = (noise(tokens, HEADS.query * HEADS.dim) for _ in range(2))
        self.scores = ops.empty((min(tokens, 512), context // INDEXER.ratio), torch.float32)
        self.selection = ops.empty((tokens, INDEXER.top_k + 1), torch.int32)

    def select(self) -> None:
        self.ops.select_groups(INDEXER, self.index_q, self.batch, self.keys, self.scores, self.selection)

    def attend(self) -> None:
        cache = replace(self.cache, key_run=INDEXER.ratio)
        self.ops.sparse_attention(INDEXER, self.q, HEADS, self.batch, cache, self.selection, self.out)

    def attend_to_all(self) -> None:
        self.ops.attention(self.q, HEADS, self.batch, self.cache, self.out)


def _codes(ops: Ops, block: Tensor, blocks: int) -> KvCache:
    data = ops.empty((blocks, *block.shape), torch.int16).copy_((block * 4096).short())
    return KvCache(data, torch.full((*data.shape[:3], BLOCK_TOKENS), 1 / 4096))


def microseconds(layers: list[Layer], part: Callable[[Layer], None]) -> float:
    """For each layer and token."""

    def step() -> None:
        for layer in layers:
            part(layer)

    def replay() -> None:
        captured()
        if layers[0].q.is_cuda:
            torch.cuda.synchronize()

    step()
    captured = layers[0].ops.capture(step)
    return 1e6 * statistics.median(timeit.repeat(replay, number=1, repeat=7)) / len(layers) / len(layers[0].q)


def main(device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu") -> None:
    torch.set_num_threads(1)
    ops = open_ops(device)
    print(f"{'us per token and layer':<24} {'context':>8} {'indexer':>9} {'attention':>10} {'dense':>9}")
    for sequences, new_tokens in STEPS[device]:
        for context in CONTEXTS:
            layers = [
                Layer(ops, sequences, new_tokens, context) for _ in range(max(LAYERS // sequences // new_tokens, 1))
            ]
            indexer, sparse, dense = (
                microseconds(layers, part) for part in (Layer.select, Layer.attend, Layer.attend_to_all)
            )
            print(f"{f'{sequences} x {new_tokens} tokens':<24} {context:8} {indexer:9.2f} {sparse:10.2f} {dense:9.2f}")


if __name__ == "__main__":
    typer.run(main)
