"""The model's 4-bit copy of itself. Only its projections are its own: all else is the model's, the KV cache too."""

from dataclasses import replace

import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import SELF
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.parts import Projection
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.weights.formats import INT4


def copy_config(target: ModelSpec, on_cpu: bool) -> ModelSpec:
    model = Blueprint(target)
    obstacles = {
        "on a GPU": not on_cpu,
        "with recurrent layers": any(cache.pool == "states" for cache in model.needs.caches),
        "with weights that have no smaller copy": not rounded_copy(model, torch.float32, torch.float32).sources,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise StartupError(f"--draft-model {SELF} does not work {obstacle}; leave it out, or name a small model")
    return replace(target, rounds_target=True)


def rounded_copy(model: Blueprint, activation_dtype: torch.dtype, kv_dtype: torch.dtype) -> Blueprint:
    copy = Blueprint(model.config, model.partition, activation_dtype, kv_dtype, model)
    for each in copy.needs.parameters:
        if isinstance(each, Projection) and not each.source.format.groups and each.source.stored_width % 32 == 0:
            each.source = replace(each.source, format=INT4, published=False)
            copy.sources.append(each.source)
    return copy
