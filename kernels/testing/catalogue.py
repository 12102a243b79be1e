"""The cases, with their sizes: odd ones, and ones on each side of where a backend changes its schedule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.cuda.sizes import ATTENTION_SPLIT
from lockstep.kernels.latent import LatentHeads
from lockstep.kernels.layouts import (
    FP8_DTYPES,
    Activation,
    Blocking,
    DeltaHeads,
    Extent,
    Grouping,
    Heads,
    Indexer,
    MambaHeads,
)
from lockstep.kernels.routing import Routing
from lockstep.kernels.testing import (
    attention,
    encoders,
    experts,
    images,
    latent,
    mamba,
    matmul,
    ngrams,
    recurrent,
    replay,
    rows,
    sampling,
    sparse,
    streams,
)
from lockstep.kernels.testing.attention import CACHE_TOLERANCES, AttentionShape
from lockstep.kernels.testing.encoders import EncoderShape
from lockstep.kernels.testing.latent import LatentShape
from lockstep.kernels.testing.matmul import Storage
from lockstep.kernels.testing.rig import Case, Results

# What to `reserve` before running any of them.
EXTENT = Extent(
    tokens=1280,
    sequences=40,
    logit_rows=40,
    positions=1280,
    heads=Heads(query=16, kv=4, dim=256, group=4),
    features=4608,
    vocab_size=20_011,
    num_experts=60,
    experts_per_token=8,
)
LONG_CONTEXT, WIDE_INPUTS = ATTENTION_SPLIT + 40, 2112  # for the cases that a GPU runs at start-up

FLOATS = (Storage(torch.bfloat16), Storage(torch.float16), Storage(torch.float32))
QUANTIZED = (Storage(torch.int8), Storage(torch.float8_e4m3fn), Storage(torch.float8_e4m3fn, 128))
NIBBLES = tuple(
    Storage(torch.uint8, groups=each)
    for each in (Grouping(32), Grouping(128, reordered=True), Grouping(16, fp4=True), Grouping(32, fp4=True))
)
BLOCKS = tuple(Storage(torch.uint8, blocks=Blocking(each)) for each in BlockType)
GROUPED = Heads(query=6, kv=2, dim=64, group=3)


def accuracy(body: Callable[..., Results], *arguments: Any) -> Case:
    """A case that is compared with the reference."""
    layers = [argument for argument in arguments if isinstance(argument, AttentionShape)]
    tolerance = max((CACHE_TOLERANCES[layer.cache_dtype] for layer in layers), default=0.0)
    if any(isinstance(argument, Storage) and (argument.groups or argument.blocks) for argument in arguments):
        tolerance = matmul.GROUPED_TOLERANCE
    if any(isinstance(argument, EncoderShape) and argument.integer for argument in arguments):
        tolerance = encoders.INTEGER_TOLERANCE
    tolerance = max([tolerance, *(argument.tolerance for argument in arguments if isinstance(argument, LatentShape))])
    return Case(_name(body, arguments), lambda rig: body(rig, *arguments), tolerance=tolerance)


def standalone(body: Callable[..., Results], *arguments: Any) -> Case:
    """A case that makes its own comparisons."""
    return Case(_name(body, arguments), lambda rig: body(rig, *arguments), against_reference=False)


def all_cases(half: torch.dtype = torch.int16) -> list[Case]:
    """`half` is the backend's 16-bit cache type."""
    storage = Storage(half if half.is_floating_point else torch.float16)
    whole_step = standalone(replay.replayed, AttentionShape(GROUPED, half), storage, True)
    return [
        *_product_cases(),
        *_block_cases(),
        *_row_cases(),
        *_expert_cases(),
        *_attention_cases(half),
        *_latent_cases(half),
        *_encoder_cases(),
        *_image_cases(half),
        *_recurrent_cases(),
        *_mamba_cases(),
        *_sparse_cases(half),
        *_stream_cases(),
        *_sampling_cases(),
        whole_step,
    ]


def _product_cases() -> list[Case]:
    cases = [accuracy(matmul.embedding, storage, 131, width) for storage in FLOATS for width in (7, 1100)]
    for storage in (*FLOATS, *QUANTIZED):
        cases += [
            accuracy(matmul.product, storage, 1, 80, 4160),
            accuracy(matmul.product, storage, 19, 131, 333, True),
            standalone(matmul.product_by_rows, storage, (1, 2, 7, 17, 131), 48, 2112),
            standalone(matmul.product_by_columns, storage, 5, (0, 1, 50, 67, 150), 200),
            accuracy(matmul.expert_product, storage, 23, 5, 2, 70, 150),
        ]
        gated = replace(storage, activation=Activation.SWIGLU)
        cases += [
            accuracy(matmul.product, gated, 19, 77, 333, True),
            standalone(matmul.product_by_columns, gated, 5, (0, 1, 50, 77), 200),
            accuracy(matmul.expert_product, gated, 23, 5, 2, 77, 150),
        ]
    for storage in NIBBLES:
        gated = replace(storage, activation=Activation.SWIGLU)
        cases += [
            accuracy(matmul.product_plus_addend, storage, 19, 131, 336),
            standalone(matmul.product_by_rows, storage, (1, 2, 7, 17, 131), 48, 544),
            standalone(matmul.product_by_columns, gated, 5, (0, 1, 50, 77), 224),
            accuracy(matmul.expert_product, gated, 23, 5, 2, 77, 160),
        ]
    return [
        *cases,
        accuracy(matmul.product_plus_addend, replace(QUANTIZED[0], activation=Activation.SWIGLU), 131, 77, 40),
        standalone(
            matmul.product_by_rows, Storage(torch.bfloat16, activation=Activation.SWIGLU), (1, 2, 7, 17, 131), 48, 2112
        ),
        *(accuracy(matmul.biased_experts, replace(FLOATS[0], activation=each), 37) for each in Activation),
        accuracy(matmul.product, replace(FLOATS[0], activation=Activation.GELU), 19, 77, 33, True),
        accuracy(matmul.product, FLOATS[0], 3, 1, 1, True),
        accuracy(matmul.product, FLOATS[0], 1160, 200, 96),
        accuracy(matmul.product_plus_addend, replace(FLOATS[0], activation=Activation.GELU), 601, 77, 40),
        standalone(matmul.product_by_rows, replace(NIBBLES[1], activation=Activation.SWIGLU), (7, 601), 24, 160),
        accuracy(matmul.product, Storage(torch.int8, 32), 4, 40, 100),
        accuracy(matmul.expert_product, FLOATS[0], 3, 60, 8, 32, 48),
        accuracy(matmul.expert_product, FLOATS[0], 300, 3, 2, 32, 2080),
    ]


def _block_cases() -> list[Case]:
    cases = []
    for storage in BLOCKS:
        inputs = storage.whole(544)
        cases += [
            replace(accuracy(matmul.embedding, storage, 37, inputs), tolerance=0.0),
            accuracy(matmul.product_plus_addend, storage, 19, 37, inputs),
        ]
    for type in (BlockType.Q5_0, BlockType.Q4_K):
        storage = Storage(torch.uint8, blocks=Blocking(type, reordered=type == BlockType.Q4_K))
        gated = replace(storage, activation=Activation.SWIGLU)
        cases += [
            standalone(matmul.product_by_rows, storage, (1, 2, 7, 17, 131), 48, 512),
            standalone(matmul.product_by_columns, gated, 5, (0, 1, 50, 77), 256),
            accuracy(matmul.expert_product, gated, 23, 5, 2, 77, 256),
        ]
    return cases


def _expert_cases() -> list[Case]:
    return [
        *(
            accuracy(experts.routing, *shape, Routing(normalize))
            for shape in ((2, 2), (8, 2), (60, 7))
            for normalize in (False, True)
        ),
        *(accuracy(experts.routing, 60, 7, Routing(normalize, sigmoid=True), True) for normalize in (False, True)),
        accuracy(experts.routing, 60, 7, Routing(sigmoid=True)),
        accuracy(experts.routing, 60, 7, Routing(), False, True),
        *(accuracy(experts.routing, count, k, rule, rule.sigmoid) for count, k, rule in experts.GROUPED),
        *(standalone(experts.routing_of_nans, *shape) for shape in (*experts.GROUPED, (60, 7, Routing()))),
        *(accuracy(experts.combination, k, width) for k, width in ((1, 5), (3, 1100))),
    ]


def _row_cases() -> list[Case]:
    return [
        *(accuracy(rows.norm, width, first) for width in (7, 576, 4099) for first in (False, True)),
        *(accuracy(rows.norm, 77, False, kind) for kind in ("LAYER", "NONE")),
        *(accuracy(rows.group_norm, 3, 22, kind) for kind in ("RMS", "LAYER", "NONE")),
        accuracy(rows.elementwise, 1100),
        *(accuracy(rows.gated_by_head, *shape) for shape in ((3, 22), (10, 128))),
        *(accuracy(rows.selection, width) for width in (5, 1100)),
    ]


def _attention_cases(half: torch.dtype) -> list[Case]:
    by_type = [AttentionShape(GROUPED, dtype) for dtype in (half, torch.float32, *FP8_DTYPES)]
    odd_shapes = [
        AttentionShape(Heads(query=8, kv=1, dim=128, group=8), half, qk_norm=True),
        AttentionShape(Heads(query=2, kv=2, dim=256, group=1), half),
        AttentionShape(Heads(query=4, kv=2, dim=80, group=7, offset=5), torch.float8_e4m3fn, qk_norm=True),
        AttentionShape(Heads(query=1, kv=1, dim=6, group=4, offset=3), torch.float32),
    ]
    odd_shapes += [
        AttentionShape(Heads(query=2, kv=1, dim=512, group=2), half, qk_norm=True, rotary_dim=128, scale=0.03),
        AttentionShape(GROUPED, half, 21, qk_norm=True, rotary_dim=20, interleaved=True, cap=2.0),
    ]
    unrotated = AttentionShape(
        Heads(query=3, kv=2, dim=16, group=2, offset=1), half, rotary_dim=0, alibi=True, sinks=True
    )
    plain, windows = by_type[0], [AttentionShape(GROUPED, half, window) for window in (1, 21, 530)]
    uneven = AttentionShape(Heads(query=4, kv=2, dim=22, group=3, offset=1), half)
    cpu_only = [accuracy(attention.equalized, uneven)]
    cpu_only += [standalone(attention.shared_prefixes, layer) for layer in (plain, replace(unrotated, window=270))]
    return [
        *cpu_only * (half == torch.int16),
        *(accuracy(attention.mixed_step, layer, 1100) for layer in (plain, windows[2])),
        *(accuracy(attention.mixed_step, layer, 150) for layer in (*by_type[1:], *odd_shapes, *windows[:2])),
        *(accuracy(attention.extreme_values, layer) for layer in by_type),
        *(standalone(attention.overflow, layer, 15) for layer in by_type[:3]),
        standalone(attention.overflow, AttentionShape(GROUPED, half, 2, cap=2.0), 254),
        standalone(attention.by_chunks, by_type[2], 40, 40),
        accuracy(attention.mixed_step, unrotated, 600),
        accuracy(attention.queries_alone, odd_shapes[0]),
        standalone(attention.by_chunks, replace(unrotated, cap=2.0), 530, 24),
        standalone(attention.by_chunks, plain, 1036, 24),
        standalone(attention.by_chunks, AttentionShape(GROUPED, half, 100), 620, 24),
        *(standalone(attention.by_heads, plain, *heads) for heads in ((0, 2), (2, 5), (5, 6))),
    ]


def _latent_cases(half: torch.dtype) -> list[Case]:
    small = LatentHeads(query=3, latent=48, plain=10, rope=6)
    by_type = [LatentShape(small, dtype) for dtype in (half, torch.float32, *FP8_DTYPES)]
    real = LatentShape(LatentHeads(query=2, latent=512, plain=128, rope=64), half, interleaved=True)
    many = LatentShape(LatentHeads(query=20, latent=144, plain=0, rope=32), half)
    return [
        *[accuracy(latent.equalized_rope, by_type[0])] * (half == torch.int16),
        accuracy(latent.mixed_step, by_type[0], LONG_CONTEXT),
        *(accuracy(latent.mixed_step, layer, 70) for layer in (*by_type[1:], real)),
        accuracy(latent.extreme_rows, real),
        accuracy(latent.extreme_rows, by_type[2]),
        *(standalone(latent.spoiled_row, layer, 14) for layer in by_type[:3]),
        standalone(latent.latent_by_chunks, replace(by_type[0], heads=replace(small, query=1)), 519, 12),
        accuracy(latent.latent_by_heads, many, 3, 10),
        accuracy(latent.head_product, FLOATS[0], 53, 3, 70, 40, 6),
        *(accuracy(latent.head_product, each, 5, 2, 24, 512, 0) for each in (QUANTIZED[2], NIBBLES[1], BLOCKS[0])),
    ]


def _encoder_cases() -> list[Case]:
    plain = EncoderShape(Heads(query=2, kv=2, dim=32, group=1))
    biased, near = EncoderShape(GROUPED, biased=True), EncoderShape(Heads(query=1, kv=1, dim=64, group=1), reach=17)
    odd_shapes = [
        EncoderShape(Heads(query=2, kv=2, dim=72, group=3, offset=2), reach=64, biased=True, scale=0.3),
        EncoderShape(Heads(query=1, kv=1, dim=6, group=1), reach=0),
        EncoderShape(Heads(query=1, kv=1, dim=256, group=1)),
    ]
    return [
        *(accuracy(encoders.attended, layer) for layer in (plain, biased, near, *odd_shapes)),
        accuracy(encoders.attended, replace(near, reach=None), (401, 2)),
        accuracy(encoders.attended, near, (2, 401)),
        accuracy(encoders.attended, replace(near, reach=None), (1, 2, 0) * 13),
        *(standalone(encoders.attended_in_any_company, layer) for layer in (plain, odd_shapes[0])),
        *(standalone(encoders.attended_by_heads, biased, *heads) for heads in ((2, 5), (5, 6))),
        *(accuracy(encoders.rotated, *shape) for shape in ((64, 64), (72, 20), (80, 40, True))),
        *(accuracy(encoders.pooled, width) for width in (5, 300)),
        *(accuracy(encoders.normalized, width) for width in (1, 3, 1100)),
        *(accuracy(rows.norm, 384, first, "LAYER", True) for first in (False, True)),
    ]


def _image_cases(half: torch.dtype) -> list[Case]:
    seeing = AttentionShape(GROUPED, half, axes=3, pictures=True)
    near = replace(seeing, window=21, qk_norm=True, rotary_dim=20, interleaved=True)
    tower, grouped = (
        EncoderShape(Heads(query=1, kv=1, dim=72, group=1), integer=True),
        EncoderShape(GROUPED, integer=True),
    )
    widths = [replace(tower, heads=replace(tower.heads, dim=dim)) for dim in (6, 128, 130)]
    return [
        *(accuracy(encoders.attended, layer) for layer in (tower, *widths, replace(tower, reach=17))),
        *(accuracy(encoders.attended_at_the_limits, layer) for layer in (tower, widths[1])),
        standalone(encoders.attended_in_any_company, tower),
        standalone(encoders.attended_with_a_fault, tower),
        standalone(encoders.attended_by_heads, grouped, 2, 5),
        *(accuracy(images.patches, *form) for form in ((1,), (16,), (14, 2), (20, 1, True), (3, 2, True))),
        *(accuracy(images.mixed, *shape) for shape in ((1, 5), (9, 1100))),
        *(accuracy(body, width) for body in (images.placed, images.clamped) for width in (5, 1100)),
        *(accuracy(images.rotated_on_axes, *shape) for shape in ((80,), (72, 2))),
        *(accuracy(images.convolved, *shape) for shape in ((1, 5), (9, 1100))),
        *(accuracy(images.activated, name, 37) for name in ("GELU_TANH", "QUICK_GELU", "GEGLU_TANH")),
        *(accuracy(attention.mixed_step, layer, 150) for layer in (seeing, near)),
        *(accuracy(attention.pictures_by_chunks, layer, ATTENTION_SPLIT) for layer in (seeing, near)),
        standalone(attention.text_beside_a_tower, near, 270),
    ]


def _recurrent_cases() -> list[Case]:
    grouped = DeltaHeads(value=4, key=2, key_dim=16, value_dim=8, group=2)
    return [
        accuracy(recurrent.mixed_recurrence, DeltaHeads(value=1, key=1, key_dim=128, value_dim=72, group=1)),
        accuracy(
            recurrent.mixed_recurrence, DeltaHeads(value=2, key=2, key_dim=20, value_dim=11, group=3, offset=2), 2
        ),
        accuracy(recurrent.plain_convolution, 301, 3),
        accuracy(recurrent.plain_convolution, 37, 4, 3),
        standalone(recurrent.recurrence_by_chunks, DeltaHeads(value=1, key=1, key_dim=32, value_dim=16, group=1), 19),
        standalone(recurrent.recurrence_by_heads, grouped, 1, 3),
    ]


def _mamba_cases() -> list[Case]:
    odd = MambaHeads(count=2, num_groups=2, dim=11, state_dim=20, group=3, offset=2, min_step=0.2, max_step=0.7)
    return [
        accuracy(mamba.mixed_scan, MambaHeads(count=1, num_groups=1, dim=40, state_dim=128, group=1)),
        accuracy(mamba.mixed_scan, odd, 2),
        standalone(mamba.scan_by_chunks, MambaHeads(count=1, num_groups=1, dim=16, state_dim=32, group=1), 38),
        standalone(mamba.scan_by_heads, MambaHeads(count=4, num_groups=2, dim=8, state_dim=16, group=2), 1, 3),
    ]


def _sparse_cases(half: torch.dtype) -> list[Case]:
    small, two_splits = Indexer(num_heads=4, dim=32, ratio=4, top_k=5), Indexer(num_heads=16, dim=16, ratio=4, top_k=67)
    odd, wide = Indexer(num_heads=3, dim=22, ratio=2, top_k=3), Indexer(num_heads=33, dim=128, ratio=8, top_k=1)
    layer = AttentionShape(Heads(query=6, kv=2, dim=32, group=3), half, rotary_dim=16, axes=3)
    uneven = AttentionShape(Heads(query=4, kv=2, dim=22, group=7, offset=5), torch.float8_e4m3fn, rotary_dim=22)
    return [
        *(accuracy(sparse.index_keys, *each) for each in ((layer, small), (uneven, odd), (layer, wide))),
        accuracy(sparse.selected, layer, small, 300),
        accuracy(sparse.sparse_step, layer, two_splits, 400),
        accuracy(sparse.sparse_step, uneven, odd, 90),
        accuracy(sparse.sparse_step, replace(layer, cache_dtype=torch.float32), wide, 50),
        accuracy(sparse.selected_from_many, layer, replace(odd, top_k=40), 8400),
        standalone(sparse.sparse_by_chunks, replace(layer, heads=Heads(2, 1, 16, 2)), replace(two_splits, top_k=33)),
        standalone(sparse.sparse_overflow, layer, small),
        standalone(sparse.sparse_by_heads, layer, small, 2, 5),
    ]


def _stream_cases() -> list[Case]:
    return [
        *(accuracy(streams.connected, *shape) for shape in ((4, 1100), (3, 7))),
        accuracy(streams.squeezed, (1, 17, 70, 520), 66, 70, 1100),
        accuracy(streams.squeezed, (2, 3), 5, 5, 21),
        accuracy(ngrams.embedded, torch.bfloat16, 3, 40),
        accuracy(ngrams.embedded, torch.float8_e4m3fn, 4, 7),
    ]


def _sampling_cases() -> list[Case]:
    return [
        standalone(sampling.every_rule, 77),
        standalone(sampling.every_rule, EXTENT.vocab_size),
        standalone(sampling.by_neighbours, 9000),
        accuracy(sampling.drafts_and_placeholders, 50),
    ]


def _name(body: Callable[..., Results], arguments: tuple[Any, ...]) -> str:
    return f"{body.__name__}({', '.join(map(str, arguments))})"
