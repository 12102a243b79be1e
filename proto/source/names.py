"""Which files make up a model's folder, judged from their names: on disk, in the cache or on the hub."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_any_json, read_json
from lockstep.proto.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS

CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG = "config.json", "generation_config.json", "hf_quant_config.json"
TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, TEMPLATE_JSON, PROCESSOR_CONFIG = "chat_template.jinja", "chat_template.json", "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
NAMED_TEMPLATES = "additional_chat_templates"
TEKKEN = "tekken.json"  # Mistral's own tokenizer
TIKTOKEN = "tiktoken.model"  # Kimi's
OLDER_TOKENIZER = (
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "vocab.txt",
    "sentencepiece.bpe.model",
)
# sentence-transformers' files. Its first releases named the transformer's settings by the model's type.
MODULES, PIPELINE_CONFIG = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm")
OPTIONAL = (
    *(GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json"),
    *(TEMPLATE, TEMPLATE_JSON, PROCESSOR_CONFIG),
)
_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = re.compile(r".*-\d+-of-(\d+)\.safetensors")
_NAMED_TEMPLATE = re.compile(rf"{NAMED_TEMPLATES}/[\w-][\w.-]*\.jinja")

Locate = Callable[[str], Path]  # from a file's name to where it can be read


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise StartupError(
            f"cannot read the folder {folder}: {error.strerror}; check the path and its permissions"
        ) from None


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors") or name == _INDEX


def text_files(model: str, names: Collection[str]) -> list[str]:
    whole = [name for name in (TOKENIZER, TEKKEN) if name in names]
    tokenizer = whole[:1] or [name for name in names if name in OLDER_TOKENIZER]
    tokenizer = tokenizer or [name for name in names if name == TIKTOKEN]
    if not tokenizer:
        raise StartupError(f"{model} has no {TOKENIZER}; save the model to a folder with transformers, and serve that")
    return tokenizer + [name for name in names if name in OPTIONAL or _NAMED_TEMPLATE.fullmatch(name)]


def adapter_files(model: str, names: Collection[str]) -> list[str]:
    for name in (wanted := [ADAPTER_CONFIG, ADAPTER_WEIGHTS]):
        if name not in names:
            raise StartupError(f"{model} has no {name}; give an adapter that PEFT saved as safetensors")
    return wanted


def config_files(model: str, names: Collection[str], remedy: str) -> list[str]:
    if CONFIG in names:
        return [name for name in (CONFIG, MODELOPT_CONFIG, PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG) if name in names]
    if ADAPTER_CONFIG in names:
        raise StartupError(
            f"{model} is a LoRA adapter, not a model; serve its base model, and list it in --lora-adapters"
        )
    raise StartupError(f"{model} has no {CONFIG} and no .gguf file; {remedy}")


def list_modules(path: Path) -> list[tuple[str, str]]:
    """The class and the folder of each module in a modules.json."""
    modules = list(map(_module, entries)) if isinstance(entries := read_any_json(path), list) else []
    if not modules or None in modules:
        raise StartupError(f"{path} must list modules, each with a type and the name of a folder beside it; mend it")
    return list(filter(None, modules))


def _module(entry: object) -> tuple[str, str] | None:
    match entry:
        case {"type": str(kind), "path": str(folder)} if re.fullmatch(r"(\w[\w.-]*)?", folder):
            return re.sub(r"^sentence_transformers\.(\w+\.)*", "", kind), folder
    return None


def module_files(model: str, names: Collection[str], locate: Locate, weights: bool) -> list[str]:
    """All that says how a model pools. The tokenizer's config has a length limit."""
    wanted = [TOKENIZER_CONFIG]
    if MODULES in names:
        wanted += [MODULES, PIPELINE_CONFIG, *TRANSFORMER_CONFIGS]
        for kind, folder in list_modules(locate(MODULES)):
            wanted += [f"{folder}/{CONFIG}"] if folder else []
            wanted += [module_weights(model, folder, names)] if weights and kind in MODULES_WITH_WEIGHTS else []
    return [name for name in wanted if name in names]


def module_weights(model: str, folder: str, names: Collection[str]) -> str:
    inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
    return f"{folder}/{weight_files(f'{model}/{folder}', [name for name in inside if name != _INDEX], Path)[0]}"


def weight_files(model: str, names: Collection[str], locate: Locate) -> list[str]:
    """As transformers chooses them. Some models hold the same weights twice, under other names."""
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    if _INDEX in names:
        homes = read_json(locate(_INDEX)).get("weight_map")
        listed = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
        if not listed or not all(re.fullmatch(r"[^/]+\.safetensors", name) for name in listed):
            raise StartupError(f"the weight_map in {model}/{_INDEX} must name files beside it; download it again")
        if missing := [name for name in listed if name not in names]:
            raise StartupError(f"{model} lacks {missing[0]}, which its {_INDEX} names; download the model again")
        return listed
    found = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    found = [name for name in found if not name.startswith("consolidated")] or found  # Mistral's second copy
    # TGI fetches no index, but the names of the parts say how many there are.
    parts = [part for name in found if (part := _NUMBERED.fullmatch(name))]
    if parts and len(parts) < int(parts[0][1]):
        raise StartupError(f"{model} has {len(parts)} of its {int(parts[0][1])} weight files; download it again")
    if found:
        return found
    if any(name.endswith((".bin", ".pth", ".pt")) for name in names):
        raise StartupError(
            f"{model} has only pickled weights (.bin), which can run code and are never loaded; "
            "convert them to safetensors, or choose a --revision that has those"
        )
    raise StartupError(f"{model} has no .safetensors file; choose a model that is published in that format")


def weights_to_fetch(model: str, names: Collection[str], locate: Locate) -> list[str]:
    """With no index, numbered parts are taken to be one whole set."""
    files = weight_files(model, names, locate)
    return files if _INDEX in names else list(filter(_NUMBERED.fullmatch, files)) or files
