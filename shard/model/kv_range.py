"""Whether a model's keys and values can outgrow a float16 cache, which would saturate without a sign."""

import math
from pathlib import Path
from typing import cast

import torch

from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.tensors import layer_sources
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Loader
from lockstep.shard.weights.sources import MatrixSource, VectorSource


def kv_bounds(partition: Partition, path: str | Path, ops: Ops) -> dict[str, float]:
    """For each key and value projection of the rank, a magnitude that no input can take its outputs past.

    A normed row is at most sqrt(hidden) long before its gains, so Cauchy-Schwarz bounds its dot products.
    """
    config, bounds = partition.config, {}
    layers = [layer_sources(partition, index) for index in range(len(config.layers))]
    with Checkpoint(Path(path)) as checkpoint:
        loader = Loader(checkpoint, [layer["qkv"] for layer in layers], config.formats.published, ops)
        for spec, layer in zip(config.layers, layers, strict=True):
            qkv, norm = cast(MatrixSource, layer["qkv"]), cast(VectorSource, layer["attention_norm"])
            gains = loader.vector(f"{norm.modules[0]}.weight", norm.size)
            _, keys, values = qkv.parts
            for part in (keys, values):
                chunks = loader.float_rows(qkv, part)
                longest = max(float(torch.linalg.vector_norm(chunk.mul_(gains), dim=1).max()) for chunk in chunks)
                bias = loader.vector(f"{part.module}.bias", part.total).abs().max() if qkv.bias else 0
                bounds[part.module] = longest * math.sqrt(config.hidden_size) + float(bias)
            if isinstance(qk_norm := layer.get("qk_norm"), VectorSource):
                gains = loader.vector(f"{qk_norm.modules[1]}.weight", config.head_dim)
                bounds[keys.module] = float(gains.abs().max()) * math.sqrt(config.head_dim)
            # A rotation can put a pair's whole length into one of the two.
            bounds[keys.module] *= math.sqrt(2) * spec.attention.rope.amplitude()
    return bounds
