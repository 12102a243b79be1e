"""Which modules are quantized, and how. The tensors say so: a config's lists are often incomplete, or use other names.

The config adds what the tensors cannot show, such as the order of the codes in a word.
"""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from lockstep.kernels.layouts import WeightFormat
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source import open_source
from lockstep.proto.source.interface import TensorLocation
from lockstep.shard.weights.blocks import is_block_type, served_type
from lockstep.shard.weights.checkpoint import Checkpoint, unwrapped
from lockstep.shard.weights.published import Kind, Scheme
from lockstep.shard.weights.readers import PACKED_SUFFIXES

WEIGHT_SUFFIXES = (*PACKED_SUFFIXES, ".weight", "")  # a tensor of all experts may be bare
_BYTE_KINDS: dict[str, Kind] = {"F8_E4M3": "fp8", "I8": "int8"}


class MatrixType(NamedTuple):
    """Of a matrix in a quantized GGUF file."""

    name: str
    reordered: bool = False

    @classmethod
    def of(cls, tensor: TensorLocation) -> "MatrixType":
        return cls(tensor.dtype_name, tensor.column_order is not None)

    @property
    def blocks(self) -> WeightFormat | None:
        return WeightFormat.of_blocks(served_type(self.name), self.reordered) if is_block_type(self.name) else None


def matrix_types(tensors: Collection[TensorLocation]) -> dict[str, MatrixType]:
    """For each module, without its wrappers. It is empty unless some tensor has blocks."""
    if not any(is_block_type(each.dtype_name) for each in tensors):
        return {}
    return {unwrapped(each.name).removesuffix(".weight"): MatrixType.of(each) for each in tensors if each.shape[1:]}


def stored_types(path: Path) -> dict[str, MatrixType]:
    with suppress(StartupError), ExitStack() as files:  # loading reports their faults
        return matrix_types(open_source(path).tensors(files))
    return {}


def stored_scheme(checkpoint: Checkpoint, published: Scheme, module: str) -> Scheme | None:
    """The one of the config's schemes that the module's tensors are in."""
    for kind in _possible_kinds(checkpoint, module):
        if fitting := [each for each in (published, *published.others) if each.kind == kind]:
            return fitting[0] if len(fitting) == 1 else next((e for e in fitting if e.names(module)), fitting[0])
    return None


def stored_schemes(folder: Path, published: Scheme) -> dict[str, Scheme | None]:
    """For each module, without its wrappers. It is empty for a plan that is made before the weights are there."""
    with suppress(StartupError), Checkpoint(folder, vision=True) as checkpoint:  # loading reports their faults
        modules = {
            name.removesuffix(end)
            for name in checkpoint.tensors
            for end in WEIGHT_SUFFIXES
            if name.endswith(end) and (end or len(checkpoint.tensors[name].shape) == 3)
        }
        return {unwrapped(module): stored_scheme(checkpoint, published, module) for module in modules}
    return {}


def _possible_kinds(checkpoint: Checkpoint, module: str) -> tuple[Kind, ...]:
    end, tensor = next(((end, found) for end in WEIGHT_SUFFIXES if (found := checkpoint.get(module + end))), ("", None))
    match end, tensor and tensor.dtype_name:
        case ".qweight", _:
            return "awq", "gptq", "gptq_v2"
        case "_blocks", _:
            return ("mxfp4",)
        case ".weight_scale_2", _:
            return ("nvfp4",)
        case ".weight_packed", "U8":
            return ("nvfp4",) if checkpoint.get(f"{module}.weight_global_scale") else ("mxfp4", "nvfp4")
        case ".weight_packed", _:
            return ("w4a16",)
        case _, str(dtype_name) if dtype_name in _BYTE_KINDS:
            return (_BYTE_KINDS[dtype_name],)
    return ()
