"""A file's keys and tensors, taken one by one. Any that is left over might change the answer, so it is refused."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.header import MAX_FIELD_LENGTH, Header
from lockstep.proto.source.interface import TensorLocation

MAX_LAYERS = 1024
ELSEWHERE = "serve the safetensors that it was made from, or choose another file"
# Keys that do not bear on text: what converters write for any model, and what is for images.
_IDLE_KEYS = {
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "attention.layer_norm_epsilon"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("rope.dimension_sections", "rope.section_order", "n_deepstack_layers", "deepstack_mapping"),
}
_NO_POOLING = (0, -1, 2**32 - 1)


class Reader:
    def __init__(self, header: Header, stored: list[TensorLocation]) -> None:
        self.header, self.where, self.keys = header, header.where, header.fields(f"{header.architecture}.")
        self.restored: list[TensorLocation] = []
        self._left = {each.name: each for each in stored}
        self._refuse_other_kinds()
        self.num_layers = self.keys.integer("block_count", maximum=MAX_LAYERS)

    def has(self, name: str) -> bool:
        return name in self._left

    def find(self, name: str) -> TensorLocation:
        if not self.has(name):
            raise StartupError(f"{self.where} has no tensor {name}, which its header calls for; download it again")
        return self._left[name]

    def rows(self, name: str) -> int:
        """Of a matrix, or of each expert's."""
        return (1, *self.find(name).shape)[-2]

    def take(self, name: str, original: str, **changes: Any) -> None:
        """`changes` are to its `TensorLocation`."""
        tensor = replace(self.find(name), name=original, **changes)
        orders = (tensor.row_order, tensor.shape[0]), (tensor.column_order, tensor.shape[-1])
        if math.prod(tensor.shape) != math.prod(self.find(name).shape) or any(o and len(o) != n for o, n in orders):
            raise self.misshapen(name)
        self.restored.append(tensor)
        del self._left[name]

    def drop(self, pattern: str) -> None:
        """For tensors that cannot change the answer."""
        self._left = {name: each for name, each in self._left.items() if not re.fullmatch(pattern, name)}

    def cut(self, name: str, heights: Mapping[str, int]) -> None:
        """If the file has this tensor, it stands for those ones, end to end."""
        if not self.has(name):
            return
        whole = self.find(name)
        if whole.shape[0] != sum(heights.values()) or any(map(self.has, heights)):
            raise self.misshapen(name)
        offset = self._left.pop(name).offset
        for part, height in heights.items():
            size = whole.num_bytes * height // whole.shape[0]
            self._left[part] = replace(
                whole, name=part, shape=(height, *whole.shape[1:]), offset=offset, num_bytes=size
            )
            offset += size

    def factors(self, name: str, count: int) -> list[float]:
        """A small tensor that the config holds."""
        tensor = self.find(name)
        if (tensor.dtype_name, tensor.shape) != ("F32", (count,)) or count > MAX_FIELD_LENGTH:
            raise self.misshapen(name)
        self.take(name, name)  # so that it is hashed with the rest
        try:
            data = os.pread(tensor.file.fileno(), tensor.num_bytes, tensor.offset)
        except OSError as error:
            raise StartupError(f"cannot read {tensor.file.name}: {error.strerror}; check its disk") from None
        values = np.frombuffer(data.ljust(tensor.num_bytes, b"\0"), "<f4")
        if not (np.isfinite(values) & (values > 0)).all():
            raise StartupError(f"the tensor {name} in {self.where} must hold positive numbers; download it again")
        return values.tolist()

    def size(self, key: str, default: int | None = None, layers: Iterable[int] | None = None) -> int:
        """A key that may have a value for each layer. All layers, or else these, must agree."""
        if not isinstance(self.keys.values.get(key), list):
            return self.keys.integer(key, default)
        by_layer = self.by_layer(key, int)
        sizes = {by_layer[layer] for layer in layers or range(self.num_layers)}
        if len(sizes) > 1 or not 0 < min(sizes) < 2**31:
            raise self.keys.unsupported(key)
        return min(sizes)

    def by_layer(self, key: str, kind: type) -> list[Any]:
        if len(values := self.keys.items(key, kind)) < self.num_layers:
            raise self.keys.invalid(key, "a list with a value for each layer")
        return values[: self.num_layers]

    def number(self, key: str) -> float | None:
        """To llama.cpp, 0 is the same as none."""
        return self.keys.number(key) if self.keys.has(key) and self.keys.values[key] else None

    def require(self, key: str, *served: object) -> None:
        if self.keys.has(key) and self.keys.values[key] not in served:
            raise self.keys.unsupported(key)

    def layer(self, index: int, module: str | None = None) -> "Layer":
        return Layer(self, f"blk.{index}.", f"{module or f'model.layers.{index}'}.")

    def layers(self) -> list["Layer"]:
        return list(map(self.layer, range(self.num_layers)))

    def misshapen(self, name: str) -> StartupError:
        tensor = self.find(name)
        return StartupError(
            f"the tensor {name} in {self.where} is {tensor.dtype_name} {list(tensor.shape)}, "
            "which does not fit the sizes in its header; download it again"
        )

    def refuse_the_rest(self) -> None:
        if self._left:
            raise StartupError(
                f"{self.where} has the tensor {min(self._left)[:80]!r}, which is not supported in a "
                f"{self.header.architecture} model; {ELSEWHERE}"
            )
        for key, value in self.keys.values.items():
            unset = type(value) in (int, float) and not value
            if not (key in self.keys.asked or unset or key in _IDLE_KEYS):
                raise self._unsupported(f"the key {self.header.architecture}.{key[:80]}")

    def _refuse_other_kinds(self) -> None:
        if self.keys.has("pooling_type") and self.keys.values["pooling_type"] not in _NO_POOLING:
            raise self._unsupported(f"{self.header.architecture}.pooling_type, so it embeds or reranks")
        self.require("attention.causal", True)
        if rotated := next((key for key in self.header.values if key.startswith("prism.hadamard.")), None):
            raise self._unsupported(f"{rotated[:80]}, so its weights are rotated")

    def _unsupported(self, what: str) -> StartupError:
        return StartupError(f"{self.where} has {what}, which is not supported in GGUF; {ELSEWHERE}")


@dataclass(frozen=True)
class Layer:
    """A layer's tensors, by the ends of their names."""

    reader: Reader
    stored: str
    original: str

    def has(self, name: str) -> bool:
        return self.reader.has(self.stored + name)

    def rows(self, module: str) -> int:
        return self.reader.rows(f"{self.stored}{module}.weight")

    def take(self, name: str, original: str, **changes: Any) -> None:
        self.reader.take(self.stored + name, self.original + original, **changes)

    def modules(self, names: Mapping[str, str], bias: bool = False, **changes: Any) -> None:
        for name, original in names.items():
            for end in (".weight", ".bias")[: 1 + bias]:
                self.take(name + end, original + end, **changes)

    def cut(self, module: str, heights: Mapping[str, int]) -> None:
        for end in (".weight", ".bias"):
            self.reader.cut(self.stored + module + end, {self.stored + k + end: v for k, v in heights.items()})
