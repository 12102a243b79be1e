"""Gives a family's model the head that its task calls for."""

from dataclasses import replace
from typing import Any

from lockstep.kernels.layouts import Activation, NormKind, Pooling
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.interface import ModelSource
from lockstep.proto.source.task import Dense, LayerNorm, Task, answer_ids
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.families.reading import unsupported
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.heads.pooled import (
    AnswersSpec,
    DenseSpec,
    PooledSpec,
    RowNormSpec,
    StageSpec,
    UnitLengthSpec,
)
from lockstep.shard.model.spec import ModelSpec

_POOLINGS = {
    "cls": Pooling.FIRST,
    "lasttoken": Pooling.LAST,
    "mean": Pooling.MEAN,
    "max": Pooling.MAX,
    "mean_sqrt_len_tokens": Pooling.MEAN_SQRT_LENGTH,
    "weightedmean": Pooling.WEIGHTED_MEAN,
}
_DENSE_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "Identity": {},
    "Tanh": {"tanh": True},
    "ReLU": {"activation": Activation.RELU},
    "GELU": {"activation": Activation.GELU},
}
_TORCH_LAYER_NORM = NormSpec(1e-5, NormKind.LAYER, bias=True)


def with_task(spec: ModelSpec, task: Task, source: ModelSource) -> ModelSpec:
    """An encoder's family gives it its classification head, and a decoder's its language-model head."""
    if task.kind == "generate":
        return spec
    head = spec.head
    if task.pooling:
        head = _pooling_head(task, spec.hidden_size)
    elif isinstance(head, LanguageModelSpec):
        head = PooledSpec(stages=(_decoder_scores(spec, head, task, source),))
    return replace(spec, head=head, task=task, mtp_layer=None)


def _decoder_scores(spec: ModelSpec, head: LanguageModelSpec, task: Task, source: ModelSource) -> StageSpec:
    if not task.answers:
        return DenseSpec("score", len(task.labels), bias=False)
    if max(token_ids := answer_ids(task, source)) >= spec.vocab_size:
        raise StartupError(
            f"the model scores token {max(token_ids)}, but its vocabulary has {spec.vocab_size}; download it again"
        )
    return AnswersSpec(head, token_ids)


def _pooling_head(task: Task, hidden_size: int) -> PooledSpec:
    stages: list[StageSpec] = []
    width = hidden_size * len(task.pooling)
    for layer in task.layers:
        if isinstance(layer, Dense):
            stages.append(_dense(layer, width))
            width = layer.outputs
        elif isinstance(layer, LayerNorm):
            stages.append(RowNormSpec(f"{layer.module}.norm", _TORCH_LAYER_NORM))
        else:
            stages.append(UnitLengthSpec())
    # A step picks a decoder's last row and an encoder's first, and the last layer then finishes only those.
    picked = not task.encoder or (task.pooling == ("cls",) and task.include_prompt)
    return PooledSpec(() if picked else tuple(_POOLINGS[each] for each in task.pooling), tuple(stages))


def _dense(layer: Dense, width: int) -> DenseSpec:
    if layer.activation not in _DENSE_ACTIVATIONS:
        raise unsupported(f"{layer.module} ends in {layer.activation}", f"one of {', '.join(_DENSE_ACTIVATIONS)}")
    if layer.inputs != width:
        raise StartupError(
            f"{layer.module} takes {layer.inputs} inputs, but is given {width}; download the model again"
        )
    return DenseSpec(f"{layer.module}.linear", layer.outputs, layer.bias, **_DENSE_ACTIVATIONS[layer.activation])
