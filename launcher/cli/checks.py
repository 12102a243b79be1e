"""What can be refused or warned about from the flags and config.json, before any weight is read."""

import logging
import os
from itertools import combinations
from typing import Any

from lockstep.launcher.cli.flags import PUBLISHED_QUANTIZERS, STAND_INS, Flags
from lockstep.launcher.cli.options import UsageError, declarations
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.images import PROCESSORS, read_image_processor
from lockstep.proto.source.names import IMAGE_PROCESSOR_CONFIG
from lockstep.proto.source.task import Task

log = logging.getLogger(__name__)

_FOR_GENERATING = (
    *("max_best_of", "max_stop_sequences", "max_top_n_tokens", "logprobs_mode", "generation_config"),
    *("tool_call_format", "raw_reasoning", "watermark_gamma", "watermark_delta"),
)
_FOR_IMAGES = ("max_images", "max_image_pixels", "max_image_patches", "allowed_image_host")


def check_flags(flags: Flags) -> None:
    if not flags.model_id and len(flags.served_model_name) > 1:
        raise UsageError("no model was named; --served-model-name takes every word after it, so put the model first")
    if not flags.model_id:
        raise UsageError("no model was named; give a hub id, a folder or a GGUF file with --model-id or MODEL_ID")
    given = [
        (flags.sources[name], declared)
        for name, declared, _ in declarations(Flags)
        if name in flags.sources and getattr(flags, name) is not False and getattr(flags, name) != ""
    ]
    for source, declared in given:
        if declared.refused:
            raise StartupError(f"{source} is refused: {declared.help}")
    if flags.quantize == "exl2":
        raise StartupError("--quantize exl2 is not supported yet; use fp8, int8 or int4 on an unquantized checkpoint")
    if flags.draft_model and not flags.speculate:
        raise StartupError("--draft-model needs --speculate, the most tokens to draft per step; try --speculate 4")
    if "record_max_size" in flags.sources and not flags.record:
        raise StartupError(f"{flags.sources['record_max_size']} needs --record, the folder to write to")
    if flags.record_max_size < 1 << 20:
        raise StartupError(f"{flags.sources['record_max_size']} must be at least 1MiB; give a size such as 20GiB")
    if flags.update_dir and not os.path.isdir(flags.update_dir):
        raise StartupError(f"--update-dir {flags.update_dir} is not a folder; make it first")
    if not flags.api_key and "API_KEY" in os.environ:
        raise UsageError("API_KEY is set but empty; give a key, or unset it to serve without one")
    if flags.tokenizer_config_path and not os.path.isfile(flags.tokenizer_config_path):
        raise StartupError(f"--tokenizer-config-path {flags.tokenizer_config_path} is not a file; check the path")
    if flags.node_rank >= flags.nnodes:
        raise StartupError(f"--node-rank {flags.node_rank} must be below --nnodes, which is {flags.nnodes}")
    _ = flags.chat_template_source  # read before any download
    _check_token_limits(flags)
    _check_ports(flags)
    if flags.quantize in STAND_INS:
        log.warning("--quantize %s is served as %s, which rounds otherwise", flags.quantize, STAND_INS[flags.quantize])
    for source, declared in given:
        if declared.ignored:
            log.warning("%s is ignored: %s", source, declared.help)


def _check_token_limits(flags: Flags) -> None:
    if flags.max_input_tokens and flags.max_input_length:
        raise StartupError("--max-input-length is the old name of --max-input-tokens; set only one of them")
    longest_input = flags.max_input_tokens or flags.max_input_length
    total, pool, step = flags.max_total_tokens, flags.max_batch_total_tokens, flags.max_batch_prefill_tokens
    if longest_input and total and longest_input >= total:
        raise StartupError(f"--max-input-tokens {longest_input} must be below --max-total-tokens {total}; change one")
    if longest_input and pool and longest_input >= pool:
        raise StartupError(
            f"--max-input-tokens {longest_input} must be below --max-batch-total-tokens {pool}; change one"
        )
    for name, value in (("--max-total-tokens", total), ("--max-batch-prefill-tokens", step)):
        if value and pool and value > pool:
            raise StartupError(f"{name} {value} must be at most --max-batch-total-tokens {pool}; change one")
    if not flags.prefill_chunking and longest_input and step and step < longest_input:
        raise StartupError(
            f"without PREFILL_CHUNKING, --max-batch-prefill-tokens {step} must be at least "
            f"--max-input-tokens {longest_input}; raise it or turn chunking on"
        )


def _check_ports(flags: Flags) -> None:
    ports = {"--port": flags.port, "--grpc-port": flags.grpc_port, "--prometheus-port": flags.prometheus_port}
    if flags.nnodes > 1:
        if not flags.master_port:
            raise StartupError("--master-port 0 cannot be found by the other nodes; choose a port")
        ports["--master-port"] = flags.master_port
    for first, second in combinations(ports, 2):
        if ports[first] and ports[first] == ports[second]:
            raise StartupError(f"{first} and {second} are both {ports[first]}; give each its own port")


def check_config(flags: Flags, config: dict[str, Any], num_shards: int) -> None:
    """The shards judge the config in full. This is what concerns flags, and spares starting too many of them."""
    heads = dict(flags.config_override).get("num_attention_heads", config.get("num_attention_heads"))
    if isinstance(heads, int) and 0 < heads < num_shards:
        raise StartupError(
            f"{flags.model_id} has {heads} query heads, too few for {num_shards} shards; "
            f"use --num-shard {heads} or fewer, and --num-replicas for more devices"
        )
    if "medusa_num_heads" in config:
        raise StartupError(
            f"{flags.model_id} holds Medusa heads, which are not supported yet; serve its base model with --speculate"
        )
    if flags.trust_remote_code and config.get("auto_map"):
        raise StartupError(
            f"--trust-remote-code is refused: {flags.model_id} brings its own code, and remote code is not supported "
            "yet; without the flag, a model of a supported family runs on Lockstep's own code"
        )
    if flags.quantize in PUBLISHED_QUANTIZERS and not (
        config.get("quantization_config") or config.get("compression_config")
    ):
        raise StartupError(
            f"--quantize {flags.quantize} needs a checkpoint in that format, which {flags.model_id} is not; "
            "use --quantize fp8, int8 or int4"
        )


def check_task(flags: Flags, task: Task) -> None:
    """Refuses the flags that ask a model for what it cannot do, and warns of those that it has no use for."""
    if task.kind == "generate":
        return
    does = f"{flags.model_id} {'embeds' if task.kind == 'embed' else 'classifies'} text"
    refused = dict.fromkeys(("draft_model", "speculate"), "generates none")
    refused |= dict.fromkeys(("lora_adapters", "update_dir"), "only a model that generates can change its weights yet")
    refused["record"] = "only generations are recorded"
    unused = dict.fromkeys(_FOR_GENERATING, "generates none")
    if task.encoder:
        refused["kv_cache_dtype"] = "has no KV cache"
        unused["max_batch_total_tokens"] = "has no KV cache"
    if not task.chat:
        refused["chat_template"] = "its inputs go through no template"
    for name, reason in refused.items():
        if getattr(flags, name):
            raise StartupError(f"{flags.sources[name]} is refused: {does}, and {reason}; leave it out")
    for name, reason in unused.items():
        if name in flags.sources:
            log.warning("%s is ignored: %s, and %s", flags.sources[name], does, reason)


def warn_of_no_images(flags: Flags, model: ModelSettings) -> None:
    if read_image_processor(model):
        return
    if model.images and (config := open_source(model.path).config()).get("vision_config"):
        lacks = f"lacks its weights or its {IMAGE_PROCESSOR_CONFIG}"
        why = lacks if config.get("model_type") in PROCESSORS else "is not supported yet"
        log.warning("Serving text only: the vision tower of %s %s; --no-images hides this", flags.model_id, why)
    for name in _FOR_IMAGES:
        if name in flags.sources:
            log.warning("%s is ignored: this launch reads no images", flags.sources[name])


def warn_of_unused(flags: Flags, device: str) -> None:
    unused = {"device_memory": "it is for `lockstep plan`"}
    if device == "cpu":
        unused["cuda_graphs"] = "this launch is on the CPU"
        unused["cuda_memory_fraction"] = "this launch is on the CPU, where --memory-limit caps memory"
    else:
        unused["cpu_isa"] = "this launch is on GPUs"
        unused["memory_limit"] = "this launch is on GPUs, where --cuda-memory-fraction caps memory"
    if not flags.update_dir:
        unused |= dict.fromkeys(("max_loras", "max_lora_rank"), "without --update-dir, no adapter is loaded later")
    if flags.nnodes == 1:
        for name in ("master_addr", "master_port", "secret_file"):
            unused[name] = "on a single node, shards meet in the run directory"
    for name, reason in unused.items():
        if name in flags.sources:
            log.warning("%s is ignored: %s", flags.sources[name], reason)
