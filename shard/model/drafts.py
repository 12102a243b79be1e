"""Which model drafts for speculative decoding: a small one of the same vocabulary, or the checkpoint's own MTP head."""

from dataclasses import replace

import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import Resolver
from lockstep.proto.settings import MTP, ModelSettings
from lockstep.shard.model.config import load_config
from lockstep.shard.model.heads.mtp import mtp_model
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.spec import ModelSpec


def load_draft_config(settings: ModelSettings, target: ModelSpec, resolve: Resolver, on_cpu: bool) -> ModelSpec:
    name = f"--draft-model {settings.model_id}"
    if settings.model_id == MTP:
        if not target.mtp_layer:
            raise StartupError(f"{name} needs an MTP head, which this {target.family} model lacks; name a small model")
        return mtp_model(target, target.mtp_layer)

    # Drafts decide no answer, so they get the fastest weights that still guess well.
    draft = load_config(replace(settings, dtype=target.dtype_name), None, resolve, on_cpu)  # type: ignore[arg-type]
    if not draft.formats.published:
        draft = replace(draft, formats=replace(draft.formats, quantize="int8", integer=on_cpu))
    if draft.vocab_size != target.vocab_size:
        raise StartupError(
            f"{name} has a vocabulary of {draft.vocab_size:,} tokens, and the model {target.vocab_size:,}; "
            "choose a draft model with the same one"
        )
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
    return [model, Blueprint(draft, Partition(), activation_dtype, kv_dtype)] if draft else [model]
