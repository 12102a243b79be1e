"""What the launcher decides and its children obey. Flags and environment variables are read in the launcher alone."""

from dataclasses import dataclass, field
from typing import Any, Literal

# What the router's helper processes may allocate together, for templates and grammars.
CPU_HELPER_BYTES = 160 << 20
GPU_HELPER_BYTES = 1 << 30
# The router's memory budget on a CPU launch is the larger of these bytes and this many payload limits.
CPU_BUDGET_BYTES, BUDGET_PAYLOADS = 64 << 20, 8

MAX_IMAGE_PATCHES = 4096  # of an image, where the tower takes any size
IMAGE_BYTES_PER_PIXEL = 8  # while an image is decoded: two copies, in Pillow's four bytes
IMAGE_CACHE_BYTES = 128 << 20  # of the router's decoded images

MTP = "mtp"  # as a draft model's id: the checkpoint's own multi-token prediction head
SELF = "self"  # likewise, for a 4-bit copy of its own weights
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOOL_CALL_FORMATS = (
    "harmony",
    "gemma4",
    "deepseek",
    "deepseek-v3.1",
    "kimi",
    "lfm2",
    "nemotron",
    "glm",
    "qwen-xml",
    "hermes",
    "mistral-args",
    "mistral",
    "granite",
    "granite4",
    "llama",
    "generic",
)


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    level: str = "info"  # a level, or a filter list such as "info,text_generation_router=debug"
    json: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model_id: str
    path: str  # a local folder with the config, tokenizer and weights, or a GGUF file
    sha: str | None = None
    pipeline_tag: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None  # None: the checkpoint's
    quantize: Literal["fp8", "int8", "int4"] | None = None
    arithmetic: Literal["integer", "float"] | None = None  # None: integer wherever it can serve
    kv_cache_dtype: Literal["fp8_e4m3fn", "fp8_e5m2", "int16", "float32"] | None = None
    config_overrides: dict[str, Any] = field(default_factory=dict)
    images: bool = True  # False: a vision tower is left out
    max_image_patches: int = MAX_IMAGE_PATCHES


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    paths: dict[str, str] = field(default_factory=dict)  # the folders of those that the launch starts with, by name
    slots: int = 0  # how many can be loaded at once
    max_rank: int | None = None  # the launch's own adapters always fit
    update_dir: str | None = None  # where adapters and weights may be loaded from while serving


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    """Per replica. The memory plan derives those that are None."""

    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int | None = None
    max_concurrent_requests: int = 128
    speculate: int = 0
    self_draft_if_room: bool = False  # the memory plan decides whether the model's MTP head or 4-bit copy drafts


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    max_pixels: int = 52_000_000  # of one image as it is sent; a "50-megapixel" photo has a few more than 50
    max_images: int = 32  # of one request
    hosts: tuple[str, ...] = ()  # from which URLs are fetched
    helpers: int = 1  # processes that decode

    def helper_bytes(self, file_bytes: int, unit_bytes: int) -> int:
        """What one may allocate: for a file as it was sent and decoded, for its pixels, and for one image's units."""
        return 3 * file_bytes + IMAGE_BYTES_PER_PIXEL * self.max_pixels + 4 * unit_bytes + (16 << 20)


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    limit_bytes: int | None = None  # for all the launch's processes on this node
    cuda_fraction: float = 1.0
    device_bytes: int | None = None  # stands in for the device's size when only planning
    local_shards: int = 1  # shard processes of this launch on this node, which share the limit
    reserved_bytes: int = 0  # the launcher's and the router's share of the limit


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Where the ranks of a replica that spans nodes meet. The launcher on node 0 holds the store's port."""

    host: str
    port: int
    store_fd: int | None = None  # for rank 0: the inherited listening socket that the store serves on


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
    instance_id: str
    run_dir: str  # private to this start of this replica: sockets, file store and shared memory go here
    model: ModelSettings
    draft_model: ModelSettings | None = None
    adapters: AdapterSettings = field(default_factory=AdapterSettings)
    limits: BatchLimits = BatchLimits()
    memory: MemorySettings = MemorySettings()
    log: LogSettings = LogSettings()
    replica: int = 0
    rank: int = 0
    world_size: int = 1
    device: str = "cpu"  # or "cuda:N"
    threads: int = 1
    cores: tuple[int, ...] = ()  # to pin to; empty where the cores are shared
    cpu_isa: str | None = None
    cuda_graphs: tuple[int, ...] | None = None  # batch sizes; None: every step
    startup_timeout_s: float = 600.0
    bind_host: str | None = None  # serve gRPC on a free TCP port of this address instead of a Unix socket
    rendezvous: Rendezvous | None = None  # None: all ranks are on this node
    secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    instance_id: str
    model: ModelSettings
    served_names: tuple[str, ...] = ()  # all that requests may call the model; if empty, any name will do
    draft_model: ModelSettings | None = None
    adapters: AdapterSettings = field(default_factory=AdapterSettings)
    limits: BatchLimits = BatchLimits()
    log: LogSettings = LogSettings()
    num_replicas: int = 1
    num_shards: int = 1
    prefix_caching: bool = True
    prefill_chunking: bool = True
    step_timeout_s: float = 120.0
    replica_wait_s: float = 60.0  # how long a request waits when no replica is alive
    drain_timeout_s: float = 90.0
    secret: str | None = field(default=None, repr=False)

    hostname: str = "127.0.0.1"
    host_name: str = "localhost"  # that address as it was typed
    http_fd: int = -1  # inherited, bound but not yet listening
    prometheus_fd: int | None = None  # likewise
    grpc_port: int | None = None
    grpc_uds: str | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    cors_allow_origin: tuple[str, ...] = ()
    payload_limit: int = 2_000_000
    images: ImageSettings | None = None  # None unless the model reads them
    compute_type: str | None = None
    docker_label: str | None = None
    otlp_endpoint: str | None = None
    otlp_service_name: str = "text-generation-inference.router"
    record: str | None = None  # the folder, as an absolute path
    record_max_bytes: int = 1 << 30

    validation_workers: int = 2
    helper_bytes: int = CPU_HELPER_BYTES
    tokenizer_config_path: str | None = None
    chat_template: str | None = None  # its source, in place of the model's
    logprobs_mode: str = "raw_logprobs"
    max_best_of: int = 2
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_client_batch_size: int = 4
    grammar_support: bool = True
    tool_call_format: str | None = None
    raw_reasoning: bool = False
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # by the names in generation_config.json

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_names or (self.model.model_id,)

    @property
    def model_name(self) -> str:
        """In replies, metrics and logs."""
        return self.model_names[0]
