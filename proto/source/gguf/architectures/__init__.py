"""From what llama.cpp's converter wrote back to the checkpoint that it read: the config, and the tensors' names.

Rows end up in the checkpoint's order too, so the same families serve both, and the checkpoint's adapters fit.
"""

from collections.abc import Callable

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.architectures import gemma, granite, llama, ollama, qwen
from lockstep.proto.source.gguf.architectures.reading import Reader
from lockstep.proto.source.gguf.header import Header
from lockstep.proto.source.interface import Json, TensorLocation

# By `general.architecture`. Each takes the file's tensors, and returns the config.
ARCHITECTURES: dict[str, Callable[[Reader], Json]] = {
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "smollm3": llama.smollm3,
    "phi3": llama.phi3,
    **dict.fromkeys(("gpt-oss", "gptoss"), llama.gpt_oss),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), granite.granite),
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen25vl"), qwen.qwen2),
    "qwen2moe": qwen.qwen2moe,
    **dict.fromkeys(("qwen3", "qwen3vl"), qwen.qwen3),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), qwen.qwen3moe),
    "qwen3next": qwen.qwen3next,
    "qwen35": qwen.qwen35,
    "qwen35moe": qwen.qwen35moe,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
}


def restore(header: Header, stored: list[TensorLocation]) -> tuple[Json, list[TensorLocation]]:
    """Of the tensors' data, it reads only the rope's few factors."""
    if header.architecture not in ARCHITECTURES:
        raise StartupError(
            f"{header.where} has the architecture {header.architecture[:80]!r}, which is not supported in GGUF; "
            f"serve the safetensors that it was made from, or choose a file of {', '.join(sorted(ARCHITECTURES))}"
        )
    reader = Reader(*ollama.respelled(header, stored))
    config = ARCHITECTURES[header.architecture](reader)
    reader.refuse_the_rest()
    return config, reader.restored
