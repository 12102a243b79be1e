"""From flags to the settings that the children obey."""

import os
from dataclasses import replace
from typing import Any

from lockstep.launcher.cli.flags import STAND_INS, Flags
from lockstep.launcher.host.placement import Layout, Seat
from lockstep.launcher.hub.companions import Companions
from lockstep.launcher.hub.generation_config import sampling_defaults
from lockstep.proto.results import record_bytes
from lockstep.proto.settings import (
    BUDGET_PAYLOADS,
    CPU_BUDGET_BYTES,
    CPU_HELPER_BYTES,
    GPU_HELPER_BYTES,
    IMAGE_CACHE_BYTES,
    BatchLimits,
    ImageSettings,
    LogSettings,
    MemorySettings,
    ModelSettings,
    RouterSettings,
    ShardSettings,
)
from lockstep.proto.source import open_source
from lockstep.proto.source.images import read_image_processor
from lockstep.proto.source.task import read_task

# The other schemes are read from the config.
_QUANTIZERS: dict[Any, Any] = {"fp8": "fp8", "int8": "int8", "int4": "int4", "eetq": "int8", **STAND_INS}
_KV_SPELLINGS: dict[str | None, Any] = {"fp8": "fp8_e4m3fn"}

_DEFAULT_DRAFTS = 8
_POOLING_PAYLOAD = 8_000_000  # LangChain sends 1,000 texts at once
_IMAGE_PAYLOAD = 40_000_000  # a phone's largest JPEG, in base64
_GPU_IMAGE_HELPERS = 4  # a GPU encodes an image sooner than a core decodes it
_IMAGE_HELPER_BYTES = 32 << 20  # Python and Pillow, before any image
_LAUNCHER_BYTES = 48 << 20
_ROUTER_BYTES = (160 << 20) + CPU_HELPER_BYTES  # five Python processes, what requests hold, and the helpers' caps
_BYTES_A_TOKEN = 1280  # of the vocabulary, in the tokenizer's and the two grammar helpers' tables
_SHARD_DEADLINE_MARGIN_S = 30.0  # the launcher's deadline must pass first, since it can tell which rank is to blame


def log_settings(flags: Flags) -> LogSettings:
    return LogSettings(level=flags.log_level, json=flags.json_output)


def model_settings(flags: Flags, found: ModelSettings) -> ModelSettings:
    overrides: dict[str, Any] = {}
    if flags.rope_scaling or flags.rope_factor:
        overrides["rope_scaling"] = {"rope_type": flags.rope_scaling or "linear", "factor": flags.rope_factor or 1.0}
    return replace(
        found,
        dtype=flags.dtype,
        quantize=_QUANTIZERS.get(flags.quantize),
        arithmetic=flags.arithmetic,
        kv_cache_dtype=_KV_SPELLINGS.get(flags.kv_cache_dtype, flags.kv_cache_dtype),
        config_overrides=overrides | dict(flags.config_override),
        images=not flags.no_images,
        max_image_patches=flags.max_image_patches,
    )


def _generates(model: ModelSettings) -> bool:
    return read_task(model).kind == "generate"


def batch_limits(flags: Flags, model: ModelSettings, device: str) -> BatchLimits:
    by_default = flags.speculate is None and device == "cpu" and _generates(model)
    return BatchLimits(
        max_input_tokens=flags.max_input_tokens or flags.max_input_length,
        max_total_tokens=flags.max_total_tokens,
        max_batch_prefill_tokens=flags.max_batch_prefill_tokens,
        max_batch_total_tokens=flags.max_batch_total_tokens,
        max_batch_size=flags.max_batch_size,
        max_concurrent_requests=flags.max_concurrent_requests,
        speculate=_DEFAULT_DRAFTS if by_default else flags.speculate or 0,
        self_draft_if_room=by_default,
    )


def _payload_limit(flags: Flags, model: ModelSettings) -> int:
    if "payload_limit" in flags.sources:
        return flags.payload_limit
    if read_image_processor(model):
        return _IMAGE_PAYLOAD
    return flags.payload_limit if _generates(model) else _POOLING_PAYLOAD


def _image_settings(flags: Flags, device: str) -> ImageSettings:
    return ImageSettings(
        max_pixels=flags.max_image_pixels,
        max_images=flags.max_images,
        hosts=flags.allowed_image_host,
        helpers=1 if device == "cpu" else _GPU_IMAGE_HELPERS,
    )


def _image_bytes(flags: Flags, model: ModelSettings) -> int:
    """The helper, the cache of what it made, and the router's copies of one file going in and its units coming out."""
    if not (processor := read_image_processor(model)):
        return 0
    file_bytes, unit_bytes = _payload_limit(flags, model), processor.max_units * processor.max_unit_bytes
    helper = _IMAGE_HELPER_BYTES + _image_settings(flags, "cpu").helper_bytes(file_bytes, unit_bytes)
    return helper + IMAGE_CACHE_BYTES * flags.prefix_caching + file_bytes + 2 * unit_bytes


def _reserved_bytes(flags: Flags, model: ModelSettings) -> int:
    if flags.node_rank:
        return _LAUNCHER_BYTES
    config = open_source(model.path).config()
    vocab_size = (text if isinstance(text := config.get("text_config"), dict) else config).get("vocab_size")
    tables = _BYTES_A_TOKEN * (vocab_size if isinstance(vocab_size, int) else 0)
    larger_budget = max(BUDGET_PAYLOADS * _payload_limit(flags, model) - CPU_BUDGET_BYTES, 0)
    recorder = record_bytes(_payload_limit(flags, model)) if flags.record else 0
    return _LAUNCHER_BYTES + _ROUTER_BYTES + tables + larger_budget + _image_bytes(flags, model) + recorder


def shard_settings(
    flags: Flags, model: ModelSettings, companions: Companions, layout: Layout, seat: Seat, place: tuple[int, int]
) -> ShardSettings:
    """All that stays the same when a replica is restarted. `LocalNode` adds the instance and the run directory."""
    return ShardSettings(
        instance_id="",
        run_dir="",
        model=model,
        draft_model=companions.draft_model,
        adapters=companions.adapters,
        limits=batch_limits(flags, model, layout.device),
        memory=MemorySettings(
            limit_bytes=flags.memory_limit,
            cuda_fraction=flags.cuda_memory_fraction or seat.free_share,
            local_shards=len(layout.ranks_on(flags.node_rank)),
            reserved_bytes=_reserved_bytes(flags, model),
        ),
        log=log_settings(flags),
        replica=place[0],
        rank=place[1],
        world_size=layout.shards,
        device=seat.device,
        threads=seat.threads,
        cores=seat.cores,
        cpu_isa=flags.cpu_isa,
        cuda_graphs=flags.cuda_graphs,
        startup_timeout_s=flags.startup_timeout + _SHARD_DEADLINE_MARGIN_S,
    )


def router_settings(
    flags: Flags, model: ModelSettings, companions: Companions, layout: Layout, instance_id: str
) -> RouterSettings:
    """All but the ports and the secret."""
    return RouterSettings(
        instance_id=instance_id,
        model=model,
        served_names=tuple(dict.fromkeys(flags.served_model_name)),
        draft_model=companions.draft_model,
        adapters=companions.adapters,
        limits=batch_limits(flags, model, layout.device),
        log=log_settings(flags),
        num_replicas=layout.replicas,
        num_shards=layout.shards,
        prefix_caching=flags.prefix_caching,
        prefill_chunking=flags.prefill_chunking,
        step_timeout_s=flags.step_timeout,
        replica_wait_s=flags.replica_timeout,
        drain_timeout_s=flags.graceful_termination_timeout,
        grpc_port=flags.grpc_port,
        grpc_uds=flags.grpc_uds,
        host_name=flags.hostname,
        api_keys=flags.api_key,
        cors_allow_origin=flags.cors_allow_origin,
        payload_limit=_payload_limit(flags, model),
        images=_image_settings(flags, layout.device) if read_image_processor(model) else None,
        compute_type=flags.compute_type,
        docker_label=flags.docker_label,
        otlp_endpoint=flags.otlp_endpoint,
        otlp_service_name=flags.otlp_service_name,
        record=flags.record and os.path.abspath(os.path.expanduser(flags.record)),
        record_max_bytes=flags.record_max_size,
        validation_workers=flags.validation_workers,
        helper_bytes=CPU_HELPER_BYTES if layout.device == "cpu" else GPU_HELPER_BYTES,
        tokenizer_config_path=flags.tokenizer_config_path,
        chat_template=flags.chat_template_source,
        logprobs_mode=flags.logprobs_mode,
        max_best_of=flags.max_best_of,
        max_stop_sequences=flags.max_stop_sequences,
        max_top_n_tokens=flags.max_top_n_tokens,
        max_client_batch_size=flags.max_client_batch_size,
        grammar_support=not flags.disable_grammar_support,
        tool_call_format=flags.tool_call_format,
        raw_reasoning=flags.raw_reasoning,
        watermark_gamma=flags.watermark_gamma,
        watermark_delta=flags.watermark_delta,
        sampling_defaults=sampling_defaults(model.path)
        if flags.generation_config == "auto" and _generates(model)
        else {},
    )
