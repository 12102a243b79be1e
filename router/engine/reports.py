"""What the engine tells the rest of the router about itself."""

from dataclasses import dataclass
from typing import Literal, Protocol

Method = Literal["prefill", "decode"]


@dataclass(frozen=True, kw_only=True)
class FleetInfo:
    """The shards' description of themselves, with the limits of the smallest."""

    device_type: str
    device_name: str
    dtype: str
    numerics: str
    vocab_size: int
    sliding_window: int | None
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int


@dataclass(frozen=True, kw_only=True)
class ReplicaStats:
    """One replica now. Everything is 0 while it is not alive."""

    replica: int
    alive: bool = False
    waiting: int = 0
    running: int = 0
    running_max_tokens: int = 0  # what the running sequences may grow to
    total_blocks: int = 0
    used_blocks: int = 0  # held by sequences
    cached_blocks: int = 0  # held by the prefix cache alone, so evictable


class Observer(Protocol):
    """Hears of the engine's work. Called on the event loop, so it must be cheap."""

    def step_planned(self, method: Method, plan_s: float, joined_running: bool) -> None: ...

    def step_finished(
        self, method: Method, sequences: int, total_s: float, forward_s: float, commit_s: float
    ) -> None: ...

    def step_failed(self, method: Method) -> None: ...

    def drafts_checked(self, drafted: int, accepted: int) -> None: ...

    def preempted(self, sequences: int) -> None: ...

    def replica_lost(self, replica: int, resumed_requests: int) -> None: ...
