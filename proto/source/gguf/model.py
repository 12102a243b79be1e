"""A GGUF as a model source. Its header stands for all of transformers' JSON files."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.proto.source.fields import Fields
from lockstep.proto.source.gguf import tokenizer
from lockstep.proto.source.gguf.architectures import restore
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
            return restore(*open_model(self.path, files))[0]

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
        return tokenizer.tokenizer_config(read_header(self.path)) | (given or {})

    def chat_templates(self, tokenizer_config: Json) -> Any:
        return tokenizer.chat_templates(read_header(self.path))

    def weight_files(self) -> list[Path]:
        return part_paths(self.path)

    def tensors(self, files: ExitStack) -> list[TensorLocation]:
        return restore(*open_model(self.path, files))[1]
