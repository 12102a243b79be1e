"""Which of a model's files a launch needs, judged from their names: in a folder, in the cache or on the hub."""

import enum
import re
from collections.abc import Callable, Collection
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
INDEX = "model.safetensors.index.json"
GGUF_REFUSAL = "is in GGUF format, which is not supported yet; serve the safetensors model that it was made from"
_SINGLE_FILE = "model.safetensors"
_OLDER_TOKENIZER = re.compile(r"vocab\.json|merges\.txt|(tokenizer|spiece)\.model")
_OPTIONAL = re.compile(
    r"(generation_config|tokenizer_config|special_tokens_map|added_tokens|processor_config|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/[\w-][\w.-]*)\.jinja"
)


class Need(enum.Enum):
    """How much of a model. Each includes the ones before it."""

    CONFIG = enum.auto()
    TOKENIZER = enum.auto()
    WEIGHTS = enum.auto()
    ADAPTER = enum.auto()  # not a model, and includes nothing else


def needed_files(model: str, names: Collection[str], need: Need, get_index: Callable[[], Path]) -> list[str]:
    if need is Need.ADAPTER:
        return adapter_files(model, names)
    check_config_exists(model, names, "choose a whole model in the transformers format")
    configs = [name for name in (CONFIG, "hf_quant_config.json") if name in names]
    if need is Need.CONFIG:
        return configs
    weights = weight_files(model, names, get_index) if need is Need.WEIGHTS else []
    tokenizer = [TOKENIZER] if TOKENIZER in names else list(filter(_OLDER_TOKENIZER.fullmatch, names))
    if not tokenizer:
        raise StartupError(f"{model} has no {TOKENIZER}; save the model to a folder with transformers, and serve that")
    return [*configs, *tokenizer, *filter(_OPTIONAL.fullmatch, names), *weights]


def adapter_files(model: str, names: Collection[str]) -> list[str]:
    for name in (wanted := [ADAPTER_CONFIG, ADAPTER_WEIGHTS]):
        if name not in names:
            raise StartupError(f"{model} has no {name}; give an adapter that PEFT saved as safetensors")
    return wanted


def check_config_exists(model: str, names: Collection[str], remedy: str) -> None:
    if CONFIG in names:
        return
    if ADAPTER_CONFIG in names:
        raise StartupError(
            f"{model} is a LoRA adapter, not a model; serve its base model, and list it in --lora-adapters"
        )
    _refuse_gguf(model, names)
    raise StartupError(f"{model} has no {CONFIG}; {remedy}")


def weight_files(model: str, names: Collection[str], get_index: Callable[[], Path]) -> list[str]:
    """Which of a model's files are its weights, as the shards will choose them. Some models hold two sets."""
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    if INDEX in names:
        homes = read_json(get_index()).get("weight_map")
        listed = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
        if missing := [name for name in listed if name not in names or "/" in name]:
            raise StartupError(f"{model} lacks {missing[0]}, which its {INDEX} names; download the model again")
        if not listed:
            raise StartupError(f"the {INDEX} of {model} has no weight_map; download the model again")
        return listed
    found = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    # TGI fetches no index, but the names of the parts say how many there are.
    if parts := [part for name in found if (part := re.fullmatch(r".*-\d+-of-(\d+)\.safetensors", name))]:
        if len(parts) < int(parts[0][1]):
            raise StartupError(f"{model} has {len(parts)} of its {int(parts[0][1])} weight files; download it again")
        return [part[0] for part in parts]
    if found:
        return found
    if any(name.endswith((".bin", ".pth", ".pt")) for name in names):
        raise StartupError(
            f"{model} has only pickled weights (.bin), which can run code and are never loaded; "
            "convert them to safetensors, or choose a --revision that has those"
        )
    _refuse_gguf(model, names)
    raise StartupError(f"{model} has no .safetensors weights; choose a model that is published in that format")


def _refuse_gguf(model: str, names: Collection[str]) -> None:
    if any(name.lower().endswith(".gguf") for name in names):
        raise StartupError(f"{model} {GGUF_REFUSAL}")
