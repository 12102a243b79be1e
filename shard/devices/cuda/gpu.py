"""`Device` on an NVIDIA GPU, and on Triton's interpreter for tests. All threads use the GPU's default stream."""

import logging
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import triton
from torch import Tensor, distributed

from lockstep.kernels.cuda.compile_cache import MovableCache
from lockstep.kernels.cuda.ops import CudaOps
from lockstep.kernels.ops import Ops
from lockstep.kernels.testing.checked import CheckedOps
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.claims import Claim, Memory, gpu_remedy, take
from lockstep.shard.devices.cpu import HostDevice
from lockstep.shard.devices.cuda.allowances import CONTEXT_BYTES
from lockstep.shard.devices.device import AllGather
from lockstep.shard.units import show_bytes

log = logging.getLogger(__name__)

OLDEST_BLACKWELL_TRITON = (3, 7, 1)  # earlier ones leave out a proxy fence there


class Gpu:
    synchronous = False

    def __init__(self, settings: ShardSettings, dtype: torch.dtype, planned_bytes: int) -> None:
        self._settings = settings
        self._device = torch.device(self._settings.device)
        gpu = torch.cuda.get_device_properties(self._device)
        self.name = gpu.name
        if gpu.major >= 10 and tuple(map(int, re.findall(r"\d+", triton.__version__))) < OLDEST_BLACKWELL_TRITON:
            raise StartupError(
                f"Triton {triton.__version__} compiles kernels that race on {gpu.name}; "
                "install torch 2.13 or later, which brings Triton 3.7.1"
            )
        if settings.replica == settings.rank == 0 and (gpu.major != 9 or settings.world_size > 1):
            log.warning("This release has run only on a single Hopper GPU; `make gpu-check` tests it on yours")
        # Another Triton may lay a sum out in another order.
        self.backend = f"cuda sm_{gpu.major}{gpu.minor} triton {triton.__version__}"
        self.held = ExitStack()  # in a shard, until the process ends
        self._claim_memory(str(gpu.uuid), planned_bytes, gpu.total_memory)
        _prepare_compiler(self._settings)
        # Unchecked, since Python's time bounds a small step that no graph holds. Shapes follow from the code alone.
        self.ops: Ops = CudaOps(self._device, dtype)

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def pinned(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)  # the waiter sleeps; the next step is already queued
        event.record()
        return event.synchronize

    def connect(self, store: distributed.Store) -> AllGather | None:
        settings = self._settings
        for name, value in nccl_defaults(settings).items():
            os.environ.setdefault(name, value)
        distributed.init_process_group(
            "nccl",
            store=store,
            rank=settings.rank,
            world_size=settings.world_size,
            timeout=timedelta(seconds=settings.startup_timeout_s),
            device_id=self._device,
        )
        # torch 2.11 has only the older name, which later releases warn about.
        return getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)

    def self_test(self, check: Callable[[Ops], None]) -> None:
        check(CudaOps(self._device, self.ops.activation_dtype))
        torch.cuda.empty_cache()
        triton.knobs.runtime.jit_post_compile_hook = _report_late_compile

    def _claim_memory(self, uuid: str, num_bytes: int, total_bytes: int) -> None:
        settings, name = self._settings, f"{self._device} ({self.name})"
        memory = Memory(uuid, name, total_bytes, partial(gpu_remedy, total_bytes=total_bytes))
        take([memory], Claim(settings.instance_id, settings.model.model_id, os.getpid(), num_bytes), 0, self.held)
        try:
            self.bind_thread()
            # Asking makes this process's context, which the plan has counted.
            usable = torch.cuda.mem_get_info(self._device)[0] + CONTEXT_BYTES
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(f"{name} cannot be opened ({cause}); {gpu_remedy(0, total_bytes)}") from error
        if num_bytes > usable:
            raise StartupError(
                f"this launch needs {show_bytes(num_bytes)} of {name}, but other programs, which nvidia-smi lists, "
                f"leave {show_bytes(usable)}; {gpu_remedy(usable, total_bytes)}"
            )


class Interpreter(HostDevice):
    """The same kernels on host tensors. Everything is done at once, but a shard treats it as it would a GPU."""

    backend = "Triton's interpreter"
    synchronous = False

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(CheckedOps(CudaOps("cpu", dtype)), self.backend)

    def self_test(self, check: Callable[[Ops], None]) -> None:
        check(CudaOps("cpu", self.ops.activation_dtype))


def nccl_defaults(settings: ShardSettings) -> dict[str, str]:
    """NCCL takes its settings only from the environment. A user's own win."""
    defaults = {
        "NCCL_RAS_ENABLE": "0",  # its diagnostics listen on one fixed port
        "NCCL_NVLS_ENABLE": "0",  # reducing in the switch does little for a gather, and takes unplanned memory
    }
    host = (settings.bind_host or settings.rendezvous.host) if settings.rendezvous else "127.0.0.1"
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"
    return defaults


def _prepare_compiler(settings: ShardSettings) -> None:
    cache = triton.knobs.cache
    cache.manager_class = MovableCache
    try:
        os.makedirs(cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.dir).close()
    except OSError:
        log.warning("%s is not writable, so every launch compiles its kernels; set TRITON_CACHE_DIR", cache.dir)
        cache.dir = str(Path(settings.run_dir, "triton"))
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"Triton cannot start ({cause}); it needs a C compiler, Python's headers and the driver's libcuda.so.1"
        ) from error


def _report_late_compile(*, repr: str, **_: Any) -> None:
    log.warning("A kernel was compiled after warm-up, which stalled a step; please report this: %s", repr)
