"""Whether a model's keys and values can outgrow a float16 cache, which would saturate without a sign."""

import math
from pathlib import Path
from typing import cast

import torch

from lockstep.shard.model.partition import Partition
from lockstep.shard.model.spec import AttentionSpec
from lockstep.shard.model.tensors import Modules, layer_sources, qkv_rows
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.modules import ModuleReader
from lockstep.shard.weights.sources import MatrixSource, NormSource, Rows, VectorSource


def kv_bounds(partition: Partition, path: str | Path) -> dict[str, float]:
    """For each key and value projection of the rank, a magnitude that no input can take its outputs past.

    A normed row is at most sqrt(hidden) long before its gains, so Cauchy-Schwarz bounds its dot products.
    """
    config = partition.config
    bounds: dict[str, float] = {}
    if config.norm_places == "after":
        return bounds  # nothing bounds what the projections read
    with Checkpoint(Path(path)) as checkpoint:
        reader = ModuleReader(checkpoint, config.formats.published)
        for index, spec in enumerate(layer.attention for layer in config.layers):
            if not isinstance(spec, AttentionSpec) or spec.kv_from is not None:
                continue
            layer = layer_sources(partition, index)
            qkv = cast(MatrixSource, layer["qkv"])
            rows, root = qkv_rows(Modules(partition, index), spec), math.sqrt(config.kv_shape(spec)[1])
            keys, values = (_bound(reader, qkv, rows[role], cast(NormSource, layer["attention_norm"])) for role in "kv")
            if isinstance(both := layer.get("qk_norm"), VectorSource):
                keys = float(reader.vector(both)[1].abs().max()) * root
            elif isinstance(norm := layer.get("k_norm"), NormSource):
                keys = float(reader.vector(norm.weight).abs().max()) * root
            if spec.clip:
                keys, values = min(keys, spec.clip), min(values, spec.clip)
            # A rotation can put a pair's whole length into one of the two.
            keys *= math.sqrt(2) * spec.rope.amplitude() if spec.rope else 1
            for role, bound in (("k", keys), ("v", root if spec.value_norm else values)):
                bounds[rows[role][0].module] = max(bounds.get(rows[role][0].module, 0), bound)
    return bounds


def _bound(reader: ModuleReader, qkv: MatrixSource, parts: list[Rows], norm: NormSource) -> float:
    gains, shift = reader.vector(norm.weight), reader.vector(norm.bias) if norm.bias else None
    longest = shifted = bias = 0.0
    for part in parts:
        for chunk in reader.float_rows(qkv, part):
            shifted = shifted if shift is None else max(shifted, float((chunk @ shift).abs().max()))
            longest = max(longest, float(torch.linalg.vector_norm(chunk.mul_(gains), dim=1).max()))
        bias = max(bias, float(reader.bias(qkv, part).abs().max())) if qkv.bias else 0
    return longest * math.sqrt(len(gains)) + shifted + bias
