"""Small cases that reach every CPU op, weight format and cache type, for holding one build to another's bits."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.cpu.gather import SharedGather, region_bytes
from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.integer import SCHEMES, equalizers_of
from lockstep.kernels.latent import LatentHeads
from lockstep.kernels.layouts import (
    KV_CODES,
    Activation,
    DeltaHeads,
    Extent,
    Heads,
    Indexer,
    MambaHeads,
    Matrix,
    WeightFormat,
)
from lockstep.kernels.routing import Routing
from lockstep.kernels.testing import (
    attention,
    encoders,
    experts,
    images,
    latent,
    mamba,
    ngrams,
    recurrent,
    rows,
    sampling,
    sparse,
    streams,
)
from lockstep.kernels.testing.catalogue import BLOCKS, FLOATS, NIBBLES, QUANTIZED, standalone
from lockstep.kernels.testing.matmul import RandomWeight, Storage, biased_experts
from lockstep.kernels.testing.pages import Run
from lockstep.kernels.testing.rig import Case, Mismatch, Results, Rig, require_same_bits

TILE_ROWS = 12  # the most that any build's tile has; each count up to it has code of its own
OUTPUTS, INPUTS = 70, 288  # more than two panels, and more than one block of codes
HEADS = Heads(query=3, kv=1, dim=80, group=3)
CONTEXT = 270  # more than one split
EXTENT = Extent(2 * CONTEXT, 40, 40, CONTEXT, HEADS, INPUTS, 77, 3, 2)
RULES = ("greedy", "target", "min-p", "top-k", "top-p", "typical-p", "everything")


def require_portable_bits(isa: str) -> None:
    """Raises Mismatch, which names the first case in which this build differs from the portable one."""
    ops, portable = CpuOps(isa=isa), CpuOps(isa="portable")
    ops.reserve(EXTENT)
    portable.reserve(EXTENT)
    for case in build_cases():
        try:
            expected = case.run(portable)
            for name, result in case.run(ops).items():
                require_same_bits(f"using them for {name}", result, expected[name])
        except (Mismatch, ValueError) as error:  # a broken build may also refuse a good call
            raise Mismatch(f"in {case.name}, {error}") from error


def build_cases() -> Iterator[Case]:
    for storage in (*FLOATS, *QUANTIZED, *NIBBLES, *BLOCKS):
        yield standalone(stored_product, storage)
    for codes in SCHEMES:
        for storage in FLOATS:
            yield standalone(integer_product, storage, codes)
    for activation in Activation:
        yield standalone(biased_experts, replace(FLOATS[0], activation=activation), 37)
    for dtype in (torch.float32, *KV_CODES):
        yield standalone(attended, attention.AttentionShape(HEADS, dtype))
        yield standalone(latent.mixed_step, latent.LatentShape(LatentHeads(3, 80, 4, 6), dtype), 70)
        yield standalone(selectively_attended, attention.AttentionShape(HEADS, dtype))
    yield standalone(latent.head_product, FLOATS[0], 2, 2, 5, 20, 4)
    odd = attention.AttentionShape(HEADS, torch.float32, 21, True, 20, True, cap=2.0, alibi=True, sinks=True)
    yield standalone(attended, odd)
    yield standalone(recurrent.mixed_recurrence, DeltaHeads(value=1, key=1, key_dim=32, value_dim=72, group=1))
    yield standalone(mamba.mixed_scan, MambaHeads(count=1, num_groups=1, dim=22, state_dim=8, group=1))
    yield standalone(encoders.attended, encoders.EncoderShape(HEADS, reach=40, biased=True), (3, 31, 79))
    yield standalone(encoders.attended, encoders.EncoderShape(HEADS, integer=True), (3, 79))
    yield standalone(streams.connected, 3, 37)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        yield standalone(ngrams.embedded, dtype, 3, 21)
    yield standalone(encoders.rotated, 80, 40)
    yield standalone(encoders.pooled, 37)
    yield standalone(encoders.normalized, 37)
    yield standalone(images.patches, 4, 2)
    yield standalone(images.mixed, 3, 37)
    yield standalone(images.convolved, 9, 37)
    yield standalone(rows.gated_by_head, 3, 22)
    yield standalone(images.placed, 37)
    yield standalone(images.clamped, 37)
    yield standalone(images.activated, "GEGLU_TANH", 37)
    yield standalone(images.rotated_on_axes, 72, 2)
    yield standalone(rows.norm, 77)
    yield standalone(rows.group_norm, 3, 22, "LAYER")
    yield standalone(rows.elementwise, 37)
    for sigmoid in (False, True):
        yield standalone(experts.routing, 20, 3, Routing(sigmoid=sigmoid), sigmoid)
    for count, k, rule in experts.GROUPED:
        yield standalone(experts.routing, count, k, rule, rule.sigmoid)
    yield standalone(experts.combination, 3, 37)
    yield standalone(rows.selection, 37)
    yield from map(standalone, (sampled, rounded, gathered))


def stored_product(rig: Rig, storage: Storage) -> Results:
    matrix = RandomWeight(rig, storage, OUTPUTS, storage.whole(INPUTS)).matrix
    return _products(rig, matrix, embeds=storage in (*FLOATS, *BLOCKS))


def integer_product(rig: Rig, storage: Storage, codes: torch.dtype) -> Results:
    values = rig.normal(OUTPUTS, INPUTS) * 2.0 ** (rig.integers(9, INPUTS) - 4)
    format, equalizers = WeightFormat(storage.dtype, codes=codes), equalizers_of(values.abs().amax(0))
    return _products(rig, Matrix(values.to(storage.dtype), format, equalizers=equalizers), embeds=codes == torch.int16)


def _products(rig: Rig, matrix: Matrix, embeds: bool) -> Results:
    """One recording, replayed at every count of rows."""
    weight, x, live = rig.ops.pack(matrix), rig.normal(TILE_ROWS + 1, matrix.in_features), rig.live(2)
    x[1::2, 5] *= 3e4  # an outlier channel
    out, results = rig.blank(len(x), OUTPUTS), {}
    if embeds:
        results["an embedding"] = rig.blank(2, matrix.in_features)
        rig.ops.embed(rig.indices([0, OUTPUTS - 1]), weight, results["an embedding"], live)
    multiply, products = rig.ops.capture(lambda: rig.ops.matmul(x, weight, out, live)), []
    for count in range(1, len(x) + 1):
        live.fill_(count)
        multiply()
        products.append(out[:count].clone())
    return results | {"a matmul": torch.cat(products)}


def attended(rig: Rig, layer: attention.AttentionShape) -> Results:
    """A decode at a long context, and a prompt."""
    scene = attention.Scene(rig, layer, [CONTEXT, 19])
    scene.store([Run(0, 0, CONTEXT - 1)])
    return {"attention": scene.step([Run(0, CONTEXT - 1, CONTEXT), Run(1, 0, 19)])}


def selectively_attended(rig: Rig, layer: attention.AttentionShape) -> Results:
    scene = sparse.SparseScene(rig, layer, Indexer(num_heads=4, dim=80, ratio=4, top_k=3), [40])
    return {"sparse attention": scene.step([Run(0, 0, 40)])}


def sampled(rig: Rig) -> Results:
    draws = sampling.rules(rig, EXTENT.vocab_size)
    return sampling.sample(rig, [draws[rule] for rule in RULES])


def rounded(rig: Rig) -> Results:
    codes, zeros = torch.empty(4, 16, dtype=torch.uint8), torch.empty(4, 1, dtype=torch.uint8)
    rig.ops.backend.call("round_to_groups", rig.normal(4, 32), codes, scales := torch.empty(4, 1), zeros)
    results = {"4-bit codes": codes.int(), "their scales": scales, "their zeros": zeros.int()}
    for type in (BlockType.IQ4_NL, BlockType.Q5_0):
        blocks = torch.empty(4, type.form.bytes, dtype=torch.uint8)
        rig.ops.backend.call("round_to_blocks", rig.normal(4, 32), blocks, int(type))
        results[f"{type.name} blocks"] = blocks.int()
    return results


def gathered(rig: Rig) -> Results:
    """A rank alone, which takes the columns that are not its own from what the region holds."""
    assert isinstance(rig.ops.backend, CpuOps)
    region, buffer = rig.ops.empty((region_bytes(2, 70),), torch.uint8).zero_(), rig.normal(2, 70)
    SharedGather(rig.ops.backend, region, 0, 1)(buffer, 20, 50, rig.live(2))
    return {"a gather": buffer, "its region": region[region_bytes(0, 0) :].view(torch.float32)}
