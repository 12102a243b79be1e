"""The model's 4-bit copy of itself. Only its projections are its own: all else is the model's, the KV cache too."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import WeightFormat
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import SELF
from lockstep.shard.model.heads.language_model import LanguageModel
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.parts import Parameter, Projection
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Step
from lockstep.shard.weights.formats import rounded_blocks
from lockstep.shard.weights.loader import Linear
from lockstep.shard.weights.sources import MatrixSource, Rows

# A tokenizer's commonest tokens have its first ids. 8 bits for this share remove most of the head's error.
COMMON_SHARE = 1 / 6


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
    assert isinstance(copy.head, LanguageModel)
    head, parameters = copy.head.projection, copy.needs.parameters
    for each in parameters:
        if isinstance(each, Projection) and _shrinks(each.source):
            each.source = replace(each.source, format=rounded_blocks(each.source.sensitive), published=False)
    own = head.source.parts[0].taken
    common = int(model.config.vocab_size * COMMON_SHARE) // 32 * 32 - own.start
    if head.source not in model.sources and 0 < common < len(own):
        finer = replace(
            _with_rows(head.source, own[:common]), format=WeightFormat(model.config.dtype, codes=torch.int8)
        )
        parameters.remove(head)
        copy.head.projection = split = _SplitHead(_with_rows(head.source, own[common:]), head.out, Parameter(finer))
        parameters += [split.common, split]
    known = set(model.sources)
    copy.sources = [each for each in copy.needs.sources() if each not in known]
    return copy


def _shrinks(source: MatrixSource) -> bool:
    format = source.format
    small = format.groups or (format.blocks and format.blocks.type.form.bits < 6)
    return not small and source.stored_width % 32 == 0


@dataclass(eq=False)
class _SplitHead(Projection):
    """Its own weight has the rows after those of `common`."""

    common: Parameter[Linear]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        pieces = self.out.own(step).tensor_split([self.common.value.weight.out_features], dim=1)
        for linear, out in zip((self.common.value, self.value), pieces, strict=True):
            step.ops.matmul(x, linear.weight, out, step.live, linear.bias)
        return self.out.gather(step)


def _with_rows(source: MatrixSource, taken: range) -> MatrixSource:
    def narrowed(rows: Rows) -> Rows:
        return replace(rows, taken=taken, fallbacks=tuple(map(narrowed, rows.fallbacks)))

    return replace(source, parts=(narrowed(source.parts[0]),))
