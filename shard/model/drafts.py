"""Which model drafts for speculative decoding: a small one, the checkpoint's MTP head, or the model's own copy."""

from dataclasses import replace

import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import Resolver
from lockstep.proto.settings import MTP, SELF, ModelSettings
from lockstep.shard.model.config import load_config
from lockstep.shard.model.heads.mtp import mtp_model
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.rounded import copy_config, rounded_copy
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.weights.sources import MatrixSource, Rows, Source


def load_draft_config(settings: ModelSettings, target: ModelSpec, resolve: Resolver, on_cpu: bool) -> ModelSpec:
    name = f"--draft-model {settings.model_id}"
    if settings.model_id == MTP:
        if not target.mtp_layer:
            raise StartupError(
                f"{name} needs an MTP head, and none is read from this {target.family} model; name a small model"
            )
        return mtp_model(target, target.mtp_layer)
    if settings.model_id == SELF:
        return copy_config(target, on_cpu)

    # Drafts decide no answer, so they get the fastest weights that still guess well.
    settings = replace(settings, dtype=target.dtype_name, images=False)  # type: ignore[arg-type]
    draft = load_config(settings, None, resolve, on_cpu)
    if draft.task.kind != "generate":
        raise StartupError(f"{name} does not generate text; choose a small ForCausalLM model")
    if not (draft.formats.published or draft.formats.types):
        draft = replace(draft, formats=replace(draft.formats, quantize="int8", integer=on_cpu))
    if any(cache.pool == "states" for cache in Blueprint(draft).needs.caches):
        raise StartupError(
            f"{name} has recurrent layers, which cannot draft yet; choose another, or --draft-model {MTP}"
        )
    if draft.positions == "learned" and draft.max_positions < target.max_positions:
        raise StartupError(f"{name} has only {draft.max_positions} learned positions; choose one as long as the model")
    return draft


def blueprints(
    config: ModelSpec,
    draft: ModelSpec | None,
    partition: Partition,
    activation_dtype: torch.dtype,
    kv_dtype: torch.dtype,
) -> list[Blueprint]:
    """The model's, and any drafter's. A small model is whole on every rank, and needs no gathers."""
    if draft and draft.extends_target:
        model = Blueprint(replace(config, decoder=draft.decoder), partition, activation_dtype, kv_dtype)
        return [model, Blueprint(draft, partition, activation_dtype, kv_dtype, model)]
    model = Blueprint(config, partition, activation_dtype, kv_dtype)
    if not draft:
        return [model]
    if draft.rounds_target:
        return [model, rounded_copy(model, activation_dtype, kv_dtype)]
    small = Blueprint(replace(draft, vocab_size=config.vocab_size), Partition(), activation_dtype, kv_dtype)
    if draft.vocab_size != config.vocab_size:
        fitted = {source: _repadded(source, draft, config.vocab_size) for source in small.sources}
        small.sources = list(fitted.values())
        for parameter in small.needs.parameters:
            parameter.source = parameter.source and fitted[parameter.source]
    return [model, small]


def _repadded(source: Source, draft: ModelSpec, vocab_size: int) -> Source:
    """Gives a matrix that has a row for each token the target's number of them, so any id of one is valid in the other.

    The last rows, which are padding themselves, are cut off or repeated. Zeros could outscore every real token.
    """
    tables = (draft.names.embedding, *draft.names.head)  # Gemma 4's table for its layers is named after the first
    if not isinstance(source, MatrixSource) or not source.parts[0].module.startswith(tables):
        return source

    def stored(rows: Rows, taken: range) -> Rows:
        fallbacks = tuple(stored(each, taken) for each in rows.fallbacks)
        total = draft.vocab_size if rows.module in tables else rows.total
        return replace(rows, total=total, taken=taken, fallbacks=fallbacks)

    size = draft.vocab_size
    again = (range(max(size - (vocab_size - done), 0), size) for done in range(size, vocab_size, size))
    return replace(source, parts=tuple(stored(source.parts[0], run) for run in (range(min(size, vocab_size)), *again)))
