"""The limits of a model that embeds or classifies. It writes no answer, so one length bounds an input and the whole."""

from dataclasses import replace

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits
from lockstep.shard.model.spec import ModelSpec

ENCODER_STEP_TOKENS = {"cpu": 2048, "cuda": 16384}
ENCODER_STEP_SEQUENCES = 512


def pooling_limits(limits: BatchLimits, config: ModelSpec, device_type: str) -> BatchLimits:
    """Puts that length in `max_total_tokens`. A decoder's may stay unset, for the plan to fit it to the memory."""
    length = limits.max_input_tokens or limits.max_total_tokens
    if limits.max_input_tokens:
        config.check_length(limits.max_input_tokens, "--max-input-tokens")
    limits = replace(limits, max_input_tokens=None, max_total_tokens=length, speculate=0, self_draft_if_room=False)
    if not config.task.encoder:
        return limits
    length = length or config.usual_length
    step_tokens = limits.max_batch_prefill_tokens or max(ENCODER_STEP_TOKENS[device_type], length)
    if step_tokens < length:
        raise StartupError(
            f"--max-batch-prefill-tokens is {step_tokens}, but an encoder takes each input whole, and this one's may "
            f"have {length} tokens; raise it to that, or pass --max-input-tokens {step_tokens}"
        )
    return replace(
        limits,
        max_total_tokens=length,
        max_batch_prefill_tokens=step_tokens,
        max_batch_total_tokens=None,
        max_batch_size=limits.max_batch_size or ENCODER_STEP_SEQUENCES,
    )
