"""The Triton backend's entry points. Planning imports this, so Triton is imported only when a device is opened."""

import os
from importlib.util import find_spec

import torch

from lockstep.kernels.cuda import sizes
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.cuda.allowances import ALLOCATOR_BYTES, CONTEXT_BYTES, GRAPH_BYTES, MIB, NCCL_BYTES
from lockstep.shard.devices.device import Device, Footprint

INTERPRETER_BYTES = 4096 * MIB
OLDEST_CAPABILITY = (8, 0)
OLDEST_DRIVERS = {"12": "NVIDIA driver 525 or later", "13": "NVIDIA driver 580 or later"}  # by CUDA's version


def footprint(settings: ShardSettings, dtype: torch.dtype) -> Footprint:
    return Footprint(
        device_type="cuda",
        total_bytes=settings.memory.device_bytes or _total_bytes(settings.device),
        runtime_bytes={
            "context": CONTEXT_BYTES + ALLOCATOR_BYTES,
            "NCCL": NCCL_BYTES if settings.world_size > 1 else 0,
        },
        graph_bytes=GRAPH_BYTES,
        activation_dtype=dtype,
        kv_dtype=dtype,
        packed_bytes=sizes.packed_bytes,
        scratch_bytes=sizes.scratch_bytes,
    )


def open_device(settings: ShardSettings, dtype: torch.dtype, planned_bytes: int) -> Device:
    if find_spec("triton") is None:
        raise StartupError("the GPU kernels need Triton; install it with: pip install 'lockstep-inference[cuda]'")
    if settings.device == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined
    from lockstep.shard.devices.cuda.gpu import Gpu, Interpreter

    return Interpreter(dtype) if settings.device == "interpreter" else Gpu(settings, dtype, planned_bytes)


def _total_bytes(device: str) -> int:
    if device == "interpreter":
        return INTERPRETER_BYTES
    if torch.version.cuda is None:
        raise StartupError("this is a CPU build of torch; install a CUDA build, or pass --device cpu")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        driver = OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0], "a recent NVIDIA driver")
        raise StartupError(
            f"CUDA cannot start ({cause}); this torch is built for CUDA {torch.version.cuda}, which needs "
            f"{driver}: update the driver, install a torch built for an older CUDA, or pass --device cpu"
        ) from error
    if torch.device(device).index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"this shard needs {device}, but CUDA sees {count} GPU(s); "
            "lower --num-shard or --num-replicas, or list more in CUDA_VISIBLE_DEVICES"
        )
    gpu = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) < OLDEST_CAPABILITY:
        raise StartupError(
            f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and the kernels need 8.0 or later; "
            "choose another GPU with CUDA_VISIBLE_DEVICES, or pass --device cpu"
        )
    return int(gpu.total_memory)
