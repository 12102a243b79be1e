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


def footprint(settings: ShardSettings, dtype: torch.dtype) -> Footprint:
    graphs = sum(size > 0 for size in settings.cuda_graphs) * (2 if settings.limits.speculate else 1)
    return Footprint(
        device_type="cuda",
        total_bytes=settings.memory.device_bytes or _total_bytes(settings.device),
        runtime_bytes={
            "context": CONTEXT_BYTES + ALLOCATOR_BYTES,
            "graphs": graphs * GRAPH_BYTES,
            "NCCL": NCCL_BYTES if settings.world_size > 1 else 0,
        },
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
        raise StartupError(f"CUDA cannot start ({cause}); mend the NVIDIA driver, or pass --device cpu") from error
    if torch.device(device).index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"this shard needs {device}, but CUDA sees {count} GPU(s); "
            "lower --num-shard or --num-replicas, or list more in CUDA_VISIBLE_DEVICES"
        )
    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) < OLDEST_CAPABILITY:
        raise StartupError(
            f"{card.name} has compute capability {card.major}.{card.minor}, and the kernels need 8.0 or later; "
            "choose another GPU with CUDA_VISIBLE_DEVICES, or pass --device cpu"
        )
    return int(card.total_memory)
