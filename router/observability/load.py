"""How busy the launch is, as one reading of its replicas, and that reading under the names that gateways look for."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lockstep.proto.sampling import BLOCK_TOKENS


@dataclass(frozen=True, kw_only=True)
class ReplicaStats:
    """What a scrape reads of one replica. Everything is 0 while it is not alive."""

    alive: bool = False
    waiting: int = 0
    running: int = 0
    running_max_tokens: int = 0  # what the running sequences may grow to
    total_blocks: int = 0
    used_blocks: int = 0  # held by sequences
    cached_blocks: int = 0  # held by the prefix cache alone, so evictable
    total_image_rows: int = 0
    cached_image_rows: int = 0


@dataclass(frozen=True)
class Load:
    replicas: Sequence[ReplicaStats]
    held: int  # sequences that are on no replica yet

    def total(self, field: str) -> int:
        return sum(getattr(replica, field) for replica in self.replicas)

    @property
    def waiting(self) -> int:
        return self.held + self.total("waiting")

    @property
    def running(self) -> int:
        return self.total("running")

    @property
    def kv_usage(self) -> float:
        """From 0 to 1. Blocks that only the prefix cache holds are free."""
        return self.total("used_blocks") / max(self.total("total_blocks"), 1)


@dataclass(frozen=True, eq=False)
class GatewayGauges(Collector):
    """The model server protocol of Kubernetes' inference gateway, whose default names are vLLM's.

    A gateway reads one series of each, so they describe the whole launch.
    """

    _load: Callable[[], Load]
    _model_name: str
    _adapters: Collection[str]
    _adapter_slots: int

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        yield self._gauge("num_requests_waiting", "Sequences waiting", load.waiting)
        yield self._gauge("num_requests_running", "Sequences running", load.running)
        yield self._gauge("kv_cache_usage_perc", "The share of KV blocks that sequences hold, up to 1", load.kv_usage)
        blocks = {"block_size": BLOCK_TOKENS, "num_gpu_blocks": load.total("total_blocks")}
        yield self._gauge("cache_config_info", "The KV pools of the live replicas", 1, **blocks)
        # An adapter is loaded before it is asked for, so none ever waits. Gateways take the latest by its value.
        adapters = {"running_lora_adapters": ",".join(self._adapters), "waiting_lora_adapters": ""}
        yield self._gauge(
            "lora_requests_info", "Loaded adapters", time.time(), max_lora=self._adapter_slots, **adapters
        )

    def _gauge(self, name: str, meaning: str, value: float, /, **labels: object) -> Metric:
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name", *labels])
        gauge.add_metric([self._model_name, *map(str, labels.values())], value)
        return gauge
