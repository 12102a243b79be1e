"""Which of a model's files a launch needs."""

import enum
import glob
from collections.abc import Collection
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.choice import choose, is_gguf
from lockstep.proto.source.names import (
    CONFIG,
    Locate,
    adapter_files,
    config_files,
    is_weights,
    module_files,
    text_files,
    weights_to_fetch,
)


class Need(enum.Enum):
    """How much of a model. Each includes the ones before it."""

    CONFIG = enum.auto()
    TOKENIZER = enum.auto()
    WEIGHTS = enum.auto()
    ADAPTER = enum.auto()  # not a model, and includes nothing else


def gguf_parts(
    model: str, names: Collection[str], need: Need, tag: str | None, usual: Collection[str] = ()
) -> list[str]:
    """Empty if the model is in transformers' format, which wins where there are both and no tag."""
    has_safetensors = any(is_weights(name) and "/" not in name for name in names)
    if not tag and (not any(map(is_gguf, names)) or (has_safetensors and (CONFIG in names or need is Need.ADAPTER))):
        return []
    check_gguf_serves(model, need)
    return choose(model, names, tag, usual)


def check_gguf_serves(model: str, need: Need) -> None:
    if need is Need.ADAPTER:
        raise StartupError(f"{model} is in GGUF format; give the adapter that PEFT saved, which works on a GGUF model")
    if need is Need.TOKENIZER:
        raise StartupError(
            f"{model} is in GGUF format, which holds its own weights; leave out --weights-cache-override"
        )


def held_files(folder: Path) -> list[str]:
    """With those one folder down, where a repository keeps its modules, or the parts of each GGUF."""
    return [name for pattern in ("*", "*/*") for name in glob.glob(pattern, root_dir=folder)]


def needed_files(model: str, names: Collection[str], need: Need, locate: Locate) -> list[str]:
    if need is Need.ADAPTER:
        return adapter_files(model, names)
    configs = config_files(model, names, "choose a whole model in the transformers format")
    configs += module_files(model, names, locate, need is Need.WEIGHTS)
    if need is Need.CONFIG:
        return configs
    weights = weights_to_fetch(model, names, locate) if need is Need.WEIGHTS else []
    return list(dict.fromkeys([*configs, *text_files(model, names), *weights]))
