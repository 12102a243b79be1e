"""Runs real models' steps on `meta` while Triton compiles each launch for a GPU that is not there.

It replaces Triton's driver, so call it through `tests.support.workers`.
"""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lockstep.kernels.cuda import matmul
from lockstep.kernels.cuda.compile_cache import MovableCache
from lockstep.kernels.cuda.ops import CudaOps
from lockstep.kernels.layouts import (
    BLOCK_TOKENS,
    Activation,
    Axes,
    Batch,
    Extent,
    Heads,
    KvCache,
    Matrix,
    Norm,
    Pooling,
    Runs,
    WeightFormat,
)
from lockstep.kernels.ops.ngrams import NgramTable
from lockstep.kernels.testing.catalogue import EXTENT
from lockstep.proto.settings import AdapterSettings, BatchLimits, MemorySettings, ModelSettings, ShardSettings
from lockstep.shard.execution.graphs import step_sizes
from lockstep.shard.execution.synthetic import build_step, spread_chunks
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.planning.planner import make_planner
from lockstep.shard.warmup import build_runner, worst_step
from lockstep.shard.weights.loader import Linear
from lockstep.shard.weights.sources import NgramSource, NormSource, VectorSource
from tests.support.hazards import find_hazards

launches = []


@dataclass(frozen=True)
class Binary:
    kernel: str
    tile: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    matrix_instructions: frozenset[str]
    hazards: list[str]
    stages_operand: bool  # a dot's weights are computed, and then pass through shared memory
    waits: bool  # for the kernel before it
    from_cache: bool
    after_warm_up: bool


def compile_launches(architecture, cache):
    """From now on a launch only compiles. Returns the binaries by hash, and the hashes that the cache had."""
    compiled, cached = {}, set()
    target = GPUTarget("cuda", architecture, 32)
    # Triton keeps its kernels by device, so each architecture poses as one.
    driver = SimpleNamespace(
        get_current_device=lambda: architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.cache.dir, triton.knobs.cache.manager_class = str(cache), MovableCache
    triton.knobs.compilation.listener = lambda *, metadata, cache_hit, **_: cache_hit and cached.add(metadata["hash"])

    def compile_only(ops, kernel, grid, *arguments, **options):
        binary = kernel.warmup(*arguments, grid=grid, **options, **ops._options)
        compiled.setdefault(binary.hash, (binary, options))
        launches.append(binary.name)

    CudaOps.launch = compile_only
    return compiled, cached


def compile_model(architecture, cache, config, world_size=1, step_tokens=1024, **model):
    """Every binary that the last rank of a launch needs."""
    compiled, cached = compile_launches(architecture, cache)
    runner = meta_runner(architecture, config, world_size, step_tokens, model)
    runner.run(worst_step(runner), replay=False)
    runner.prepare(step_sizes(runner.shape))
    warm = set(compiled)
    for tokens, sequences in [(1, 1), (3, 2), (17, 1), (48, 3), (129, 128), (257, 2), (700, 1)]:
        runner.run(build_step(spread_chunks(min(tokens, step_tokens), runner.capacity, sequences)))
    return [describe(*found, key in cached, key not in warm) for key, found in compiled.items()]


def compile_encoder_ops(architecture, cache):
    """At the heads of MiniLM, MPNet and SigLIP, for a long step and then for shorter ones."""
    compiled, cached = compile_launches(architecture, cache)
    ops, warm = CudaOps("meta", torch.bfloat16, divmod(architecture, 10)), None
    live = ops.empty((1,), torch.int32)
    bias, rotary = (ops.empty(shape, torch.float32) for shape in [(12, 257), (9, 64)])
    for tokens, inputs in [(4096, 128), (1, 1), (17, 3)]:
        runs = Runs(ops.empty((inputs + 1,), torch.int32), live)
        for dim, table in [(32, None), (64, bias), (72, None)]:
            qkv, out = (ops.empty((tokens, heads * dim), torch.bfloat16) for heads in (36, 12))
            ops.bidirectional_attention(qkv, Heads(12, 12, dim, 1), runs, out, bias=table)
        ops.rope(qkv[:, : 24 * dim], dim, rotary, ops.empty((tokens,), torch.int32), live)
        vectors = ops.empty((inputs, 12 * dim), torch.float32)
        for pooling in Pooling:
            ops.pool(out, runs, pooling, vectors, runs.starts[:-1])
        ops.normalize(vectors, live)
        warm = warm or set(compiled)
    return [describe(*found, key in cached, key not in warm) for key, found in compiled.items()]


def compile_image_ops(architecture, cache):
    """For a large picture and then for smaller ones, with a decoder's attention after each."""
    compiled, cached = compile_launches(architecture, cache)
    ops, warm, heads = CudaOps("meta", torch.bfloat16, divmod(architecture, 10)), None, Heads(8, 4, 256, 2)
    ops.reserve(Extent(1024, 8, 8, 4096, heads, 4096, 1000))
    floats, integers, rows = (
        lambda *shape, dtype=dtype: ops.empty(shape, dtype) for dtype in (torch.float32, torch.int32, torch.bfloat16)
    )
    live, cache = integers(1), KvCache(rows(9, heads.kv, 2, BLOCK_TOKENS * heads.dim))
    for height, width in [(448, 448), (14, 14), (42, 70)]:
        tokens = height * width // 14**2
        x, ids = rows(tokens, 1152), integers(tokens)
        ops.patchify(ops.empty((height, width, 3), torch.uint8), 14, floats(3, 256), ids, rows(tokens, 1176), live, 2)
        ops.rope(x, 72, floats(64, 72), None, live, axes=Axes(integers(tokens, 2), integers(36)), parts=2)
        ops.clamp(x, floats(2, 1152), x, live)
        ops.activate(x, Activation.GEGLU_TANH, live, x)
        for add in (False, True):
            ops.mix_rows(floats(2304, 1152), integers(tokens, 4), floats(tokens, 4), x, live, add)
            ops.place_rows(rows(256, 1152), ids, x, live, add)
        batch = Batch(**{field.name: live if field.name.startswith("num_") else ids for field in fields(Batch)})
        qkv, out = rows(tokens, 16 * heads.dim), rows(tokens, 8 * heads.dim)
        ops.rope_and_store(qkv, floats(4096, 64), heads, batch, cache, axes=Axes(integers(tokens, 3), integers(32)))
        ops.attention(qkv[:, : out.shape[1]], heads, batch, cache, out, 1024, ahead=ids)
        warm = warm or set(compiled)
    return [describe(*found, key in cached, key not in warm) for key, found in compiled.items()]


def compile_block_ops(architecture, cache, rows_by_type):
    """An embedding, and a matmul of that many rows, in each block type."""
    compiled, cached = compile_launches(architecture, cache)
    ops, width = CudaOps("meta", torch.bfloat16, divmod(architecture, 10)), 4096
    ops.reserve(EXTENT)
    for type, rows in rows_by_type:
        format, x = WeightFormat.of_blocks(type), ops.empty((rows, width), torch.bfloat16)
        weight = ops.pack(Matrix(ops.empty((width, format.row_length(width)), torch.uint8), format))
        ops.embed(ops.empty((rows,), torch.int32), weight, x, live := ops.empty((1,), torch.int32))
        ops.matmul(x, weight, x, live)
    return [describe(*found, key in cached, False) for key, found in compiled.items()]


def layer_launches(cache, config):
    """What a decode step launches from one layer's attention to the next one's."""
    compile_model(90, cache, config, step_tokens=1)
    last = [index for index, kernel in enumerate(launches) if kernel == "attend"][-2:]
    return launches[slice(*last)]


def compile_unmended(cache, config, **model):
    matmul._await_dot = _unchanged
    return compile_model(90, cache, config, step_tokens=1, **model)


@triton.jit
def _unchanged(total):
    return total


def meta_runner(architecture, config, world_size, step_tokens, model):
    lora = model.pop("lora", False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
        settings = ShardSettings(
            instance_id="",
            run_dir="",
            model=ModelSettings(model_id="", path=folder, **model),
            limits=BatchLimits(max_batch_prefill_tokens=step_tokens),
            memory=MemorySettings(device_bytes=80 * 2**30),
            device="cuda:0",
            rank=world_size - 1,
            world_size=world_size,
            adapters=AdapterSettings(slots=2, update_dir=folder) if lora else AdapterSettings(),
        )
        planner = make_planner(settings)
    ops = CudaOps("meta", planner.config.dtype, divmod(architecture, 10))
    capacity, blueprint = planner.plan().capacity, planner.ranks[-1][0]
    ops.reserve(planner.scratch_extent(settings.rank, capacity))
    device = SimpleNamespace(
        ops=ops,
        synchronous=False,
        pinned=lambda size: torch.empty(size, dtype=torch.uint8),
        copy=lambda *_: None,
        fence=lambda: lambda: None,
    )
    return build_runner(planner, device, meta_weights(ops, blueprint), None, capacity, gather=lambda *_: None)


def meta_weights(ops, blueprint):
    def floats(*shape):
        return ops.empty(shape, torch.float32)

    def weight_of(source):
        if isinstance(source, VectorSource):
            return (
                floats(source.shape[-1], source.size // source.shape[-1])
                if source.transposed
                else floats(len(source.tensors), source.size).squeeze(0)
            )
        if isinstance(source, NgramSource):
            integers = (torch.ones(shape, dtype=torch.int64) for shape in [(1, 2), source.longest, (source.heads, 2)])
            return SimpleNamespace(table=NgramTable(torch.zeros(1), torch.ones(1), *integers))
        if isinstance(source, NormSource):
            return Norm(source.kind, source.eps, weight_of(source.weight), source.bias and weight_of(source.bias))
        rows = (source.num_experts, source.height // source.num_experts) if source.num_experts else (source.height,)
        tensors = {name: ops.empty((*rows, shape[1]), dtype) for name, (shape, dtype) in source.host_layout().items()}
        if source.format.groups and source.format.groups.reordered:
            tensors["order"] = ops.empty((*rows[:-1], source.stored_width), torch.int32)
        return Linear(
            ops.pack(Matrix(format=source.format, **tensors), source.activation), floats(*rows) if source.bias else None
        )

    return ModelWeights({source: weight_of(source) for source in blueprint.sources})


def describe(binary, options, from_cache, after_warm_up):
    cubin = next(path for name, path in binary.metadata_group.items() if name.endswith(".cubin"))
    # Only wgmma reads registers behind the program's back. Disassembling is slow.
    dumps = ["--dump-resource-usage", *["--dump-sass"] * ("wgmma" in binary.asm["ptx"])]
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *dumps, cubin], text=True)
    usage = dict(re.findall(r"(REG|STACK):(\d+)", listing))
    # The width of a wgmma is how many outputs it makes, and not how it sums one.
    instructions = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", binary.asm["ptx"])
    return Binary(
        kernel=binary.name,
        tile="x".join(str(size) for name, size in options.items() if name in ("TILE_ROWS", "TILE_COLUMNS")),
        shared_bytes=binary.metadata.shared,
        registers=int(usage["REG"]),
        spilled_bytes=int(usage["STACK"]),
        matrix_instructions=frozenset(re.sub(r"m64n\d+", "m64nN", name) for name in instructions),
        hazards=find_hazards(listing),
        stages_operand=bool(re.search(r"local_alloc %\S+ : \(tensor<\d+x\d+xb?f16", binary.asm["ttgir"])),
        waits="griddepcontrol.wait" in binary.asm["ptx"],
        from_cache=from_cache,
        after_warm_up=after_warm_up,
    )
