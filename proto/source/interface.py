"""A model's config, tokenizer, templates and tensors, as transformers spells them, whatever format holds them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

import numpy as np

from lockstep.proto.source.fields import Fields

Json = dict[str, Any]
Part = Literal["config", "generation_config", "tokenizer", "tokenizer_config", "pipeline"]
# No family's checkpoint has this module. Its gate_proj, up_proj and down_proj are each [experts, out, in].
STACKED_EXPERTS = "stacked_experts"


@dataclass(frozen=True)
class TensorLocation:
    name: str
    dtype_name: str  # safetensors' name, or that of one of GGUF's BLOCK_TYPES
    shape: tuple[int, ...]  # in values, whatever holds them
    file: BinaryIO
    offset: int
    num_bytes: int
    # What a converter did to it. Row i, along the first dimension, is stored as row `row_order[i]`; columns likewise.
    row_order: tuple[int, ...] | None = None
    column_order: tuple[int, ...] | None = None
    undo: Callable[[np.ndarray], np.ndarray] | None = None  # on each stored value of a small tensor, in float32


@dataclass(frozen=True)
class Module:
    """One of the steps that sentence-transformers runs in turn."""

    kind: str  # the name of its class, which is in full unless it is that library's own
    path: str  # of its folder. Its tensors have this before their names
    fields: Fields


class ModelSource(Protocol):
    """Each call reads afresh, or raises StartupError. What a model may lack is empty."""

    def has(self, part: Part) -> bool: ...

    def where(self, part: Part) -> str:
        """For messages."""

    def config(self) -> Json: ...

    def quantization_config(self) -> Json:
        """One that is kept apart from the config."""

    def generation_config(self) -> Json: ...

    def modules(self) -> list[Module]: ...

    def pipeline_config(self) -> Json:
        """sentence-transformers' settings for the whole of its modules."""

    def processor_configs(self) -> tuple[Fields, Fields]:
        """The image processor's settings, and those of the processor that holds it."""

    def tokenizer(self) -> str:
        """As the `tokenizers` library serializes it."""

    def tokenizer_config(self, given: Json | None) -> Json:
        """`given` is the user's, in place of the model's own."""

    def chat_templates(self, tokenizer_config: Json) -> Any:
        """One template, a mapping by name, or a list of names and templates."""

    def weight_files(self) -> list[Path]: ...

    def tensors(self, files: ExitStack) -> list[TensorLocation]:
        """Reads only headers. `files` gets the open files."""
