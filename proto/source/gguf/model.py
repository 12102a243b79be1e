"""A GGUF as a model source. Its header stands for all of transformers' JSON files."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.gguf import architectures, tokenizer
from lockstep.proto.source.gguf.header import MAX_FIELD_LENGTH
from lockstep.proto.source.gguf.parts import open_model, part_paths, read_header
from lockstep.proto.source.interface import Json, Module, Part, TensorLocation


@dataclass(frozen=True)
class GgufModel:
    path: Path  # of any of its parts

    def has(self, part: Part) -> bool:
        return part != "pipeline"

    def where(self, part: Part) -> str:
        return str(self.path)

    def config(self) -> Json:
        with ExitStack() as files:
            header, stored = open_model(self.path, files)
            return architectures.read_config(header, partial(_read_floats, {each.name: each for each in stored}))

    def quantization_config(self) -> Json:
        return {}

    def generation_config(self) -> Json:
        return tokenizer.generation_config(read_header(self.path))

    def modules(self) -> list[Module]:
        return []

    def pipeline_config(self) -> Json:
        return {}

    def processor_configs(self) -> tuple[Fields, Fields]:
        return Fields({}), Fields({})

    def tokenizer(self) -> str:
        return tokenizer.tokenizer(read_header(self.path))

    def tokenizer_config(self, given: Json | None) -> Json:
        return tokenizer.tokenizer_config(read_header(self.path)) if given is None else given

    def chat_templates(self, tokenizer_config: Json) -> Any:
        return tokenizer.chat_templates(read_header(self.path))

    def weight_files(self) -> list[Path]:
        return part_paths(self.path)

    def tensors(self, files: ExitStack) -> list[TensorLocation]:
        return architectures.restore_tensors(*open_model(self.path, files))


def _read_floats(tensors: dict[str, TensorLocation], name: str) -> list[float] | None:
    """llama.cpp keeps a rope's factors as tensors."""
    if not (tensor := tensors.get(name)):
        return None
    if tensor.dtype_name != "F32" or tensor.num_bytes > 4 * MAX_FIELD_LENGTH:
        raise StartupError(f"the tensor {name} in {tensor.file.name} is not a short list of F32; download it again")
    return np.frombuffer(os.pread(tensor.file.fileno(), tensor.num_bytes, tensor.offset), "<f4").tolist()
