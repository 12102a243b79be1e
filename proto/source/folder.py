"""A model as transformers saves it: a folder of JSON files and safetensors."""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json, read_text
from lockstep.proto.runtime.pretrained import Helper
from lockstep.proto.source import names
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.interface import Json, Module, Part, TensorLocation


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    def has(self, part: Part) -> bool:
        return os.path.lexists(self.where(part))

    def where(self, part: Part) -> str:
        return str(self.path / (names.PIPELINE_CONFIG if part == "pipeline" else f"{part}.json"))

    def config(self) -> Json:
        return read_json(self.path / names.CONFIG)

    def quantization_config(self) -> Json:
        return self._optional(names.MODELOPT_CONFIG)

    def generation_config(self) -> Json:
        return self._optional(names.GENERATION_CONFIG)

    def modules(self) -> list[Module]:
        if not os.path.lexists(listing := self.path / names.MODULES):
            return []
        modules = []
        for kind, folder in names.list_modules(listing):
            files = names.TRANSFORMER_CONFIGS if kind == "Transformer" else (names.CONFIG,) * bool(folder)
            found = next((path for name in files if os.path.lexists(path := self.path / folder / name)), None)
            if not found and kind in ("Pooling", "Dense", "LogitScore"):
                raise StartupError(f"{self.path} lacks {folder}/{names.CONFIG}; download the whole model again")
            modules.append(Module(kind, folder, Fields(read_json(found) if found else {}, source=str(found))))
        return modules

    def pipeline_config(self) -> Json:
        return self._optional(names.PIPELINE_CONFIG)

    def processor_configs(self) -> tuple[Fields, Fields]:
        """transformers once saved the image processor in a file of its own. As there, the newer place wins."""
        whole, own = (
            Fields(self._optional(name), source=str(self.path / name))
            for name in (names.PROCESSOR_CONFIG, names.IMAGE_PROCESSOR_CONFIG)
        )
        return whole.child("image_processor") if whole.has("image_processor") else own, whole

    def tokenizer(self) -> str:
        if self.has("tokenizer"):
            return read_text(self.path / names.TOKENIZER)
        if self._tekken:
            return self._tekken["tokenizer"]
        found = {*names.list_folder(self.path)} & {names.TIKTOKEN, *names.OLDER_TOKENIZER}
        with Helper() as transformers:
            if found == {names.TIKTOKEN}:
                return transformers.convert_tiktoken(str(self.path / names.TIKTOKEN), self.tokenizer_config(None))
            return transformers.convert_tokenizer(str(self.path))

    def tokenizer_config(self, given: Json | None) -> Json:
        config = self._optional(names.TOKENIZER_CONFIG) if given is None else given
        config = config if "added_tokens_decoder" in config else config | self._optional(names.SPECIAL_TOKENS)
        return self._tekken.get("special_tokens", {}) | config

    def chat_templates(self, tokenizer_config: Json) -> Any:
        """Under every spelling that transformers has saved them in. Files win over the tokenizer's config."""
        files = {path.stem: path for path in (self.path / names.NAMED_TEMPLATES).glob("*.jinja")}
        if os.path.lexists(default := self.path / names.TEMPLATE):
            files["default"] = default
        return (
            {name: read_text(path) for name, path in files.items()}
            or self._optional(names.TEMPLATE_JSON).get("chat_template")
            or tokenizer_config.get("chat_template")
            or self._optional(names.PROCESSOR_CONFIG).get("chat_template")
            or self._tekken.get("chat_template")
            or {}
        )

    def weight_files(self) -> list[Path]:
        found = names.weight_files(str(self.path), names.list_folder(self.path), self.path.joinpath)
        return [self.path / name for name in found]

    def tensors(self, files: ExitStack) -> list[TensorLocation]:
        tensors = [tensor for path in self.weight_files() for tensor in read_safetensors(path, files)]
        for folder in (module.path for module in self.modules() if module.kind in names.MODULES_WITH_WEIGHTS):
            inside = [f"{folder}/{name}" for name in names.list_folder(self.path / folder)]
            own = read_safetensors(self.path / names.module_weights(str(self.path), folder, inside), files)
            tensors += [replace(each, name=f"{folder}.{each.name}") for each in own]
        return tensors

    @cached_property
    def _tekken(self) -> Json:
        """Empty unless that is the folder's tokenizer. It takes seconds to convert, so it is read once."""
        if self.has("tokenizer") or not os.path.lexists(path := self.path / names.TEKKEN):
            return {}
        with Helper() as transformers:
            return transformers.convert_tekken(str(path))

    def _optional(self, name: str) -> Json:
        return read_json(self.path / name) if os.path.lexists(self.path / name) else {}


def read_safetensors(path: Path, files: ExitStack) -> list[TensorLocation]:
    try:
        file = files.enter_context(path.open("rb"))
        start = file.read(8)
        if start == b"version ":
            raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        # The library checks the header, and that the tensors tile the file. It does not tell their offsets.
        with safe_open(path, framework="numpy"):
            header_bytes = int.from_bytes(start, "little")
            header = json.loads(file.read(header_bytes))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror or error}; check it or download it again") from None
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({error}); delete it and download it again") from None
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        first, last = (8 + header_bytes + offset for offset in entry["data_offsets"])
        tensors.append(TensorLocation(name, entry["dtype"], tuple(entry["shape"]), file, first, last - first))
    return tensors
