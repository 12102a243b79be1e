"""Every flag and environment variable, declared once. `--help`, the parser and docs/usage.md are made from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from lockstep.launcher.cli import options
from lockstep.launcher.cli.values import (
    ASSIGNMENT,
    BATCH_SIZES,
    BOOLEAN,
    COUNT,
    FOLDER,
    FRACTION,
    GPU_NAMES,
    GPU_SIZE,
    HOST,
    IMAGE_HOST,
    KEY,
    MODEL_NAME,
    PATH,
    PORT,
    SECONDS,
    SIZE,
    SWITCH,
    choice,
    integer,
    number,
    text,
)
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_text
from lockstep.proto.sampling import MAX_TOP_N
from lockstep.proto.settings import MAX_IMAGE_PATCHES, MTP, SELF, TOOL_CALL_FORMATS, ImageSettings

PUBLISHED_QUANTIZERS = ("awq", "gptq", "marlin", "compressed-tensors")  # they only name what a checkpoint is
STAND_INS = {"bitsandbytes": "int8", "bitsandbytes-nf4": "int4", "bitsandbytes-fp4": "int4"}

_model = partial(options.flag, "Model")
_devices = partial(options.flag, "Devices and memory")
_batching = partial(options.flag, "Token limits and batching")
_requests = partial(options.flag, "Requests")
_images = partial(options.flag, "Images")
_network = partial(options.flag, "Network")
_nodes = partial(options.flag, "Several nodes")
_lifetime = partial(options.flag, "Start and stop")
_logs = partial(options.flag, "Logs and traces")
_ignored = partial(options.flag, "Left over from TGI", ignored=True)
_refused = partial(options.flag, "Left over from TGI", refused=True)


@dataclass(frozen=True, kw_only=True)
class Flags:
    model_id: str = _model(
        text("ID"),
        "",
        "A hub id, a folder, a GGUF file, or org/repo:Q4_K_M for one on the hub. Required.",
        env=("MODEL_ID", "HF_MODEL_ID"),
    )
    served_model_name: tuple[str, ...] = _model(
        MODEL_NAME,
        (),
        "The model's name in requests and replies, then any aliases; other names get a 404. "
        "Unset: replies have --model-id, and any name is accepted until there is an adapter.",
        env_separator=r"[,\s]+",
        variadic=True,
    )
    revision: str | None = _model(
        text("REF"), None, "A branch, tag or commit on the hub.", env=("REVISION", "HF_MODEL_REVISION")
    )
    dtype: Literal["float32", "float16", "bfloat16"] | None = _model(
        choice("float16", "bfloat16", "float32"), None, "float16, bfloat16 or float32. Unset: the checkpoint's."
    )
    quantize: str | None = _model(
        choice("fp8", "int8", "int4", "eetq", *PUBLISHED_QUANTIZERS, *STAND_INS, unlisted=("exl2",)),
        None,
        "Quantize the weights at load: fp8, int8 (also spelt eetq) or int4. A quantized checkpoint needs no flag.",
        env=("QUANTIZE", "HF_MODEL_QUANTIZE"),
    )
    arithmetic: Literal["integer", "float"] | None = _model(
        choice("integer", "float"),
        None,
        "How a CPU multiplies matrices: integer or float. Unset: integer, which is faster, unless fp8 or float32.",
    )
    kv_cache_dtype: str | None = _model(
        choice("fp8_e4m3fn", "fp8_e5m2", "fp8", "int16", "float32"),
        None,
        "fp8_e4m3fn (also spelt fp8), fp8_e5m2 or, on a CPU, int16 or float32. Unset: int16 on a CPU, else 16 bits.",
    )
    config_override: tuple[tuple[str, Any], ...] = _model(
        ASSIGNMENT, (), "Change a value of config.json; VALUE is JSON or plain text. Repeatable.", env_separator=r";\s*"
    )
    rope_scaling: str | None = _model(choice("linear", "dynamic"), None, "linear or dynamic, replacing the config's.")
    rope_factor: float | None = _model(
        number("a number above 0", lambda value: value > 0), None, "The factor for --rope-scaling; alone, it is linear."
    )
    lora_adapters: str | None = _model(
        text("LIST"), None, "LoRA adapters, separated by commas: each a hub id, id@revision or name=folder."
    )
    max_loras: int | None = _model(
        integer(0, 1023),
        None,
        "Adapters that can be loaded at once. Unset: those listed, and two more with --update-dir.",
    )
    max_lora_rank: int | None = _model(
        integer(1, 1024), None, "The largest rank of an adapter that is loaded later. Unset: 16, or the largest listed."
    )
    update_dir: str | None = _model(
        PATH, None, "Serve the routes that load adapters and weights, from folders inside this one."
    )
    chat_template: str | None = _model(
        text("FILE"), None, "A Jinja file, or the template itself, in place of the model's."
    )
    tokenizer_config_path: str | None = _model(PATH, None, "A file to read in place of tokenizer_config.json.")
    huggingface_hub_cache: str | None = _model(
        PATH,
        None,
        "Where downloads are kept. Unset: under HF_HOME, or ~/.cache/huggingface.",
        env=("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
    )
    weights_cache_override: str | None = _model(PATH, None, "A folder of safetensors to use in place of the model's.")
    hf_token: str | None = _model(
        text("TOKEN"),
        None,
        "For gated and private models. Unset: the token saved by hf auth login.",
        option=False,
        env=("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
        secret=True,
    )
    hf_hub_offline: bool = _model(
        BOOLEAN, False, "Never contact the hub.", option=False, env=("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
    )

    device: str = _devices(choice("auto", "cpu", "cuda"), "auto", "cpu, cuda, or auto for the GPUs if there are any.")
    num_shard: int | None = _devices(
        integer(1, 1024),
        None,
        "Tensor-parallel shards per replica. Unset: the GPUs that CUDA_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES "
        "lists, divided by the replicas; else 1.",
        env=("NUM_SHARD", "SM_NUM_GPUS"),
    )
    sharded: bool | None = _devices(
        BOOLEAN, None, "Without --num-shard: false is one shard; true is one per GPU or NUMA node, and at least two."
    )
    num_replicas: int = _devices(integer(1, 1024), 1, "Copies of the model behind the one port.")
    threads: int | None = _devices(integer(1, 1024), None, "CPU threads per shard. Unset: its share of the cores.")
    cpu_isa: str | None = _devices(
        choice("avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "neon", "portable"),
        None,
        "avx512vnni, avx512, avxvnni, avx2, neondot, neon or portable. Unset: the best at hand.",
    )
    memory_limit: int | None = _devices(SIZE, None, "Cap on all processes of a CPU launch on this node, such as 2GiB.")
    cuda_memory_fraction: float | None = _devices(
        FRACTION, None, "The share of each GPU to use, everything counted. By default, what is free at launch."
    )
    cuda_graphs: tuple[int, ...] | None = _devices(
        BATCH_SIZES, None, "Batch sizes to capture as CUDA graphs; 0 is off. By default, every step is captured."
    )
    device_memory: int | None = _devices(
        GPU_SIZE, None, f"For lockstep plan: one GPU's memory, such as 80GiB, or its name: {GPU_NAMES}."
    )

    max_input_tokens: int | None = _batching(
        COUNT, None, "The longest prompt. Unset: --max-total-tokens less one, or an embedder's own limit."
    )
    max_input_length: int | None = _batching(COUNT, None, "The old name of --max-input-tokens.")
    max_total_tokens: int | None = _batching(
        COUNT, None, "The longest prompt plus output. Unset: what the model and the memory allow."
    )
    max_batch_prefill_tokens: int | None = _batching(COUNT, None, "The most tokens in one step. Unset: by device.")
    max_batch_total_tokens: int | None = _batching(
        COUNT, None, "The tokens that a replica's KV cache holds. Unset: from the memory plan."
    )
    max_batch_size: int | None = _batching(COUNT, None, "The most sequences in one step.")
    max_concurrent_requests: int = _batching(COUNT, 128, "Running plus waiting requests per replica; more get a 429.")
    speculate: int | None = _batching(
        integer(0, 64),
        None,
        "Speculative decoding: the most tokens to draft per step, from n-grams or --draft-model; 0 is off. "
        "Unset: off on a GPU, and 8 on a CPU, with the model's MTP head or 4-bit copy where that gains and fits.",
    )
    draft_model: str | None = _batching(
        text("ID"),
        None,
        f"A small model that drafts: a hub id, id@revision, a folder, a GGUF, {MTP} for the model's own head, "
        f"or {SELF} for a 4-bit copy of its weights.",
    )
    prefix_caching: bool = _batching(BOOLEAN, True, "Reuse the KV cache of prompts that share a prefix.", option=False)
    prefill_chunking: bool = _batching(
        BOOLEAN, True, "Chunked prefill: spread a long prompt over several steps.", option=False
    )

    max_best_of: int = _requests(COUNT, 2, "The largest best_of.")
    max_stop_sequences: int = _requests(integer(0), 4, "The most stop strings in a request.")
    max_top_n_tokens: int = _requests(
        integer(0, MAX_TOP_N), 5, f"The largest top_n_tokens or top_logprobs, up to {MAX_TOP_N}."
    )
    max_client_batch_size: int = _requests(COUNT, 4, "The most prompts in one /v1/completions call.")
    payload_limit: int = _requests(
        SIZE,
        2_000_000,
        "The largest request body, in bytes. For a model that embeds or classifies, the default is 8,000,000, and for "
        "one that reads images 40,000,000.",
    )
    validation_workers: int = _requests(integer(1, 1024), 2, "Threads that tokenize.")
    disable_grammar_support: bool = _requests(SWITCH, False, "Refuse requests that need a grammar.")
    generation_config: str = _requests(
        choice("auto", "none", unlisted=("vllm",)),
        "auto",
        "auto: the OpenAI and Anthropic routes default to the sampling in the model's generation_config.json. Or none.",
    )
    logprobs_mode: str = _requests(
        choice("raw_logprobs", "processed_logprobs"),
        "raw_logprobs",
        "The default of the field logprobs_mode: raw_logprobs, or processed_logprobs for those that were sampled from.",
    )
    tool_call_format: str | None = _requests(
        choice(*TOOL_CALL_FORMATS), None, f"One of {', '.join(TOOL_CALL_FORMATS)}. Unset: the chat template's."
    )
    raw_reasoning: bool = _requests(SWITCH, False, "Leave a model's thought in its reply's text, with the tags.")
    watermark_gamma: float = _requests(FRACTION, 0.5, "The share of the vocabulary that a watermark favours.")
    watermark_delta: float = _requests(number(), 2.0, "What a watermark adds to those logits.")
    enable_prefill_logprobs: bool = _requests(
        SWITCH, False, "Prompt logprobs, which are always on.", env=("ENABLE_PREFILL_LOGPROBS", "REQUEST_LOGPROBS")
    )

    no_images: bool = _images(SWITCH, False, "Leave a model's vision tower out, and serve only its text.")
    max_images: int = _images(COUNT, ImageSettings.max_images, "The most images in a request.")
    max_image_pixels: int = _images(
        COUNT,
        ImageSettings.max_pixels,
        "The largest image that is decoded. The memory plan has 8 bytes for each pixel.",
    )
    max_image_patches: int = _images(
        integer(16, 1 << 20),
        MAX_IMAGE_PATCHES,
        "Where the vision tower takes any size, an image is scaled down to at most this many patches.",
    )
    allowed_image_host: tuple[str, ...] = _images(
        IMAGE_HOST,
        (),
        "A host whose image URLs are fetched, such as example.com, *.example.com or 10.0.0.5:9000. Repeatable.",
        env_separator=r"[,\s]+",
    )

    hostname: str = _network(
        HOST, "127.0.0.1", "The address or name to listen on; 0.0.0.0 is every interface. The variable takes no name."
    )
    port: int = _network(PORT, 3000, "The HTTP port; 0 picks a free one.", short="-p")
    grpc_port: int | None = _network(PORT, None, "Serve gRPC to clients on this port; 0 picks a free one.")
    grpc_uds: str | None = _network(PATH, None, "Serve gRPC to clients on this Unix socket, as TGI's shards do.")
    prometheus_port: int | None = _network(PORT, None, "Serve /metrics on this port too.")
    api_key: tuple[str, ...] = _network(
        KEY,
        (),
        "Require this bearer token. Repeatable. Prefer API_KEY, with one key per line: ps shows a command line.",
        secret=True,
        env_separator=r"\s*\n\s*",
    )
    cors_allow_origin: tuple[str, ...] = _network(
        text("ORIGIN"),
        (),
        "An origin whose web pages may call the server, or * for any. Repeatable.",
        env_separator=r"[,\s]+",
    )
    shard_uds_path: str = _network(PATH, "/tmp/text-generation-server", "The prefix of the private run directory.")

    nnodes: int = _nodes(integer(1, 1024), 1, "The number of hosts. Each runs a launcher with the same flags.")
    node_rank: int = _nodes(integer(0, 1023), 0, "This host's number. Node 0 serves the clients.")
    master_addr: str = _nodes(text("HOST"), "localhost", "Node 0's address, as the other nodes reach it.")
    master_port: int = _nodes(PORT, 29500, "Where node 0 waits for the others. Never opened on a single node.")
    secret_file: str | None = _nodes(PATH, None, "A file with the secret that the nodes share.")
    lockstep_secret: str | None = _nodes(text("SECRET"), None, "That secret itself.", option=False, secret=True)

    startup_timeout: float = _lifetime(SECONDS, 1800.0, "For a replica to load and warm up, downloads aside.")
    step_timeout: float = _lifetime(SECONDS, 120.0, "For one step, after which its replica counts as stuck.")
    replica_timeout: float = _lifetime(SECONDS, 60.0, "How long a request waits while no replica is alive.")
    graceful_termination_timeout: float = _lifetime(
        number("seconds, from 0 to 1000000", lambda value: 0 <= value <= 1e6, "SECONDS"),
        90.0,
        "For running requests to finish after SIGTERM or SIGINT.",
        short="-g",
    )

    json_output: bool = _logs(SWITCH, False, "Log one JSON object per line.")
    log_level: str = _logs(
        text("FILTER"), "info", "A level, or a list like info,text_generation_router=debug.", option=False
    )
    otlp_endpoint: str | None = _logs(text("URL"), None, "Send OpenTelemetry traces here, over gRPC.")
    otlp_service_name: str = _logs(text("NAME"), "text-generation-inference.router", "The service name in traces.")
    record: str | None = _logs(
        FOLDER,
        None,
        "Write every generation to JSONL files in this folder, for lockstep verify. They hold prompts and answers.",
        env=("RECORD_DIR",),  # other tools set RECORD=1, which must not put prompts on a disk
    )
    record_max_size: int = _logs(
        SIZE,
        1 << 30,
        "The most that the recordings in that folder may take, such as 20GiB. The oldest files are deleted first.",
    )
    compute_type: str | None = _logs(text("TEXT"), None, "The value of the x-compute-type header.", option=False)
    docker_label: str | None = _logs(text("TEXT"), None, "The docker_label that /info reports.", option=False)
    env: bool = _logs(SWITCH, False, "Log the versions, the machine and the flags at start.", short="-e", env=())
    version: bool = _logs(SWITCH, False, "Print the version and exit.", short="-V", env=())

    waiting_served_ratio: float | None = _ignored(number(), None, "prompts join the running batch at every step.")
    max_waiting_tokens: int | None = _ignored(integer(0), None, "prompts join the running batch at every step.")
    usage_stats: str | None = _ignored(choice("on", "off", "no-stack"), None, "no telemetry is ever sent.")
    disable_custom_kernels: bool = _ignored(SWITCH, False, "there is one set of kernels, which keeps answers the same.")
    trust_remote_code: bool = _ignored(
        SWITCH,
        False,
        "remote code is never run, and a model that brings some is refused with this flag.",
        env=("TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE"),
    )
    ngrok_authtoken: str | None = _ignored(text("TOKEN"), None, "no tunnel is opened.", secret=True)
    ngrok_edge: str | None = _ignored(text("EDGE"), None, "no tunnel is opened.")
    attention: str | None = _ignored(text("NAME"), None, "there is one attention kernel.", option=False)
    use_flash_attention: str | None = _ignored(text("BOOL"), None, "there is one attention kernel.", option=False)
    tgi_wiggle_room: str | None = _ignored(
        text("X"), None, "the memory plan needs no margin; --cuda-memory-fraction leaves room for others.", option=False
    )
    ze_affinity_mask: str | None = _ignored(text("LIST"), None, "Intel GPUs are not used.", option=False)
    ngrok: bool = _refused(SWITCH, False, "Lockstep opens no tunnels; run the ngrok agent in front of --port.")

    sources: Mapping[str, str] = field(default_factory=dict, repr=False)  # the flag or variable behind each given value

    @classmethod
    def read(cls, typed: Mapping[str, Any], environ: Mapping[str, str]) -> "Flags":
        given, sources = options.read(cls, typed, environ)
        return cls(**given, sources=sources)

    @property
    def model_name(self) -> str:
        return self.served_model_name[0] if self.served_model_name else self.model_id

    @cached_property
    def chat_template_source(self) -> str | None:
        """As in vLLM, a value with Jinja's braces is the template itself. A file is read once, so it may be a pipe."""
        given = self.chat_template
        if given is None or "{{" in given or "{%" in given:
            return given
        if not (source := read_text(given)).strip():
            raise StartupError(f"--chat-template {given} is empty; give a Jinja template, or leave the flag out")
        return source
