"""Which model drafts for speculative decoding: a small one of the same vocabulary, or the checkpoint's own MTP head."""

from dataclasses import replace

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import Resolver
from lockstep.proto.settings import MTP, ModelSettings
from lockstep.shard.model.config import load_config
from lockstep.shard.model.names import of_mtp
from lockstep.shard.model.spec import AttentionSpec, ModelSpec


def load_draft_config(settings: ModelSettings, target: ModelSpec, resolve: Resolver, on_cpu: bool) -> ModelSpec:
    name = f"--draft-model {settings.model_id}"
    if settings.model_id == MTP:
        if not target.mtp_layers:
            raise StartupError(f"{name} needs an MTP head, which this {target.family} model lacks; name a small model")
        layer = next(each for each in reversed(target.layers) if isinstance(each.attention, AttentionSpec))
        return replace(target, layers=(layer,), names=of_mtp(target.names), is_mtp=True)

    # Drafts decide no answer, so they get the fastest weights that still guess well.
    draft = load_config(replace(settings, dtype=target.dtype_name), None, resolve, on_cpu)  # type: ignore[arg-type]
    if not draft.formats.published:
        draft = replace(draft, formats=replace(draft.formats, quantize="int8", integer=on_cpu))
    if draft.vocab_size != target.vocab_size:
        raise StartupError(
            f"{name} has a vocabulary of {draft.vocab_size:,} tokens, and the model {target.vocab_size:,}; "
            "choose a draft model with the same one"
        )
    if draft.delta:
        raise StartupError(
            f"{name} has recurrent layers, which cannot draft yet; choose another, or --draft-model {MTP}"
        )
    if draft.position_offset is not None and draft.max_positions < target.max_positions:
        raise StartupError(f"{name} has only {draft.max_positions} learned positions; choose one as long as the model")
    return draft
