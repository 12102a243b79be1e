"""Where each published scheme keeps its codes and scales. Every 4-bit one is read into the same `Groups`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import FP4_VALUES
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.checkpoint import Checkpoint, Stored
from lockstep.shard.weights.published import Kind

SCALE_SUFFIXES = ("_scale", "_scale_inv")  # despite its name, the second multiplies too
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs is


@dataclass(frozen=True)
class Groups:
    """A module's 4-bit weights, as `layouts.Matrix` has them."""

    codes: Tensor
    scales: Tensor  # float32 [out, groups]
    zeros: Tensor | None
    factor: float = 1.0  # on every scale
    order: Tensor | None = None

    def rows(self, rows: slice) -> "Groups":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def dequantize(self, size: int) -> Tensor:
        codes = _nibbles(self.codes).int()
        groups = torch.arange(codes.shape[1]) // size
        levels = torch.tensor(FP4_VALUES)[codes] if self.zeros is None else codes - self.zeros[:, groups]
        values = levels * (self.scales * self.factor)[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]


@dataclass(frozen=True)
class PackedModule:
    """One that should have these sizes. With `experts`, its tensors hold them all, and one is read."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    group_size: int
    experts: int | None = None
    expert: int | None = None

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group_size)

    def has(self, suffix: str) -> bool:
        return self.checkpoint.get(self.name + suffix) is not None

    def integers(self, suffix: str, dtype_name: str, *shape: int) -> Tensor:
        return self._find(suffix, shape).require([dtype_name]).read()

    def floats(self, suffix: str, *shape: int) -> Tensor:
        return self._find(suffix, shape).read_floats()

    def number(self, suffix: str) -> float:
        stored = self.checkpoint.find(self.name + suffix, None)
        if self.experts and stored.shape in ((self.experts,), (self.experts, 1)):
            return float(stored.of_expert(self.expert).read_floats())
        return float(self.checkpoint.find(stored.name, stored.shape and (1,)).read_floats())

    def _find(self, suffix: str, shape: tuple[int, ...]) -> Stored:
        stack = (self.experts,) if self.experts else ()
        return self.checkpoint.find(self.name + suffix, (*stack, *shape)).of_expert(self.expert)


def _read_awq(module: PackedModule) -> Groups:
    def unpack(suffix: str, height: int) -> Tensor:
        words = module.integers(suffix, "I32", height, module.outputs // 8)
        return _nibbles(words).unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1)

    codes = unpack(".qweight", module.inputs)
    scales = module.floats(".scales", module.groups, module.outputs).T
    return Groups((codes[::2] | codes[1::2] << 4).T, scales, unpack(".qzeros", module.groups).T)


def _read_gptq(module: PackedModule, zero_shift: int) -> Groups:
    words = module.integers(".qweight", "I32", module.inputs // 8, module.outputs)
    zeros = _nibbles(module.integers(".qzeros", "I32", module.groups, module.outputs // 8) + zero_shift)
    scales = module.floats(".scales", module.groups, module.outputs)
    return _in_order(Groups(words.T.contiguous().view(torch.uint8), scales.T, zeros.T), module, ".g_idx")


def _read_w4a16(module: PackedModule) -> Groups:
    codes = module.integers(".weight_packed", "I32", module.outputs, module.inputs // 8).view(torch.uint8)
    scales = module.floats(".weight_scale", module.outputs, module.groups)
    zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
    if module.has(".weight_zero_point"):
        words = module.integers(".weight_zero_point", "I32", -(-module.outputs // 8), module.groups)
        zeros = _nibbles(words.T.contiguous()).T[: module.outputs]
    return _in_order(Groups(codes, scales, zeros), module, ".weight_g_idx")


def _read_mxfp4(module: PackedModule) -> Groups:
    grid = module.outputs, module.groups
    if module.has(".weight_packed"):
        codes = module.integers(".weight_packed", "U8", module.outputs, module.inputs // 2)
        exponents = module.integers(".weight_scale", "U8", *grid)
    else:
        codes = module.integers("_blocks", "U8", *grid, 16).flatten(1)
        exponents = module.integers("_scales", "U8", *grid)
    if exponents.max() == 255:
        raise StartupError(
            f"the scales of {module.name} are not finite; download the checkpoint again, or choose another"
        )
    return Groups(codes, (exponents.int() << 23).view(torch.float32), None, factor=0.5)


def _read_nvfp4(module: PackedModule) -> Groups:
    by_modelopt = not module.has(".weight_packed")
    codes = module.integers(".weight" if by_modelopt else ".weight_packed", "U8", module.outputs, module.inputs // 2)
    factor = module.number(".weight_scale_2" if by_modelopt else ".weight_global_scale")
    scales = module.floats(".weight_scale", module.outputs, module.groups)
    return Groups(codes, scales, None, 0.5 * factor if by_modelopt or not factor else 0.5 / factor)


READERS: dict[Kind, Callable[[PackedModule], Groups]] = {
    "awq": _read_awq,
    "gptq": lambda module: _read_gptq(module, 0x11111111),  # its first format stores each zero point less one
    "gptq_v2": lambda module: _read_gptq(module, 0),
    "w4a16": _read_w4a16,
    "mxfp4": _read_mxfp4,
    "nvfp4": _read_nvfp4,
}
PACKED_SUFFIXES = (".qweight", ".weight_packed", "_blocks", ".weight_scale_2")  # a module with one of these has 4 bits


def _nibbles(packed: Tensor) -> Tensor:
    octets = packed.view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)


def _in_order(groups: Groups, module: PackedModule, suffix: str) -> Groups:
    """With act-order, a group's inputs lie apart. This brings them together."""
    plain = torch.arange(module.inputs, dtype=torch.int32) // module.group_size
    if not module.has(suffix) or torch.equal(owners := module.integers(suffix, "I32", module.inputs), plain):
        return groups
    owners, order = owners.sort(stable=True)
    if not torch.equal(owners, plain):
        raise StartupError(
            f"{module.name}{suffix} does not put {module.group_size} inputs in each group; check its group_size"
        )
    codes = _nibbles(groups.codes)
    return replace(groups, codes=codes[:, order[::2]] | codes[:, order[1::2]] << 4, order=order.int())


def read_scales(
    checkpoint: Checkpoint, weight: Stored, block: tuple[int, int] | None, rows: range, transposed: bool
) -> Tensor:
    """The scales of some rows of 8-bit codes: [rows, column blocks], or [rows, 1] if they do not vary along a row."""
    names = [weight.name + suffix for suffix in SCALE_SUFFIXES]
    stored = next((checkpoint.tensors[name] for name in names if name in checkpoint.tensors), None)
    if stored is None:
        raise StartupError(
            f"the tensor {weight.name} is {'int8' if weight.dtype == torch.int8 else 'fp8'}, but the checkpoint has "
            f"neither {names[0]} nor {names[1]}; download it again, or choose another"
        )
    if stored.shape and stored.shape[0] > 1:
        stored = stored.of_expert(weight.expert)
    height, width = weight.shape[::-1] if transposed else weight.shape
    scales, taken = stored.read_floats(), torch.arange(rows.start, rows.stop, rows.step)
    scales = scales.T if transposed and scales.dim() == 2 else scales
    if block and scales.shape == (-(-height // block[0]), -(-width // block[1])):
        return scales[taken // block[0]]
    if scales.numel() == 1:
        return scales.view(1, 1).expand(len(rows), 1)
    if scales.shape in ((height,), (height, 1)):
        return scales.view(height, 1)[taken]
    raise StartupError(
        f"the scales {stored.name} are shaped {list(stored.shape)}, which fits neither the whole, the rows nor the "
        f"blocks of a {height} x {width} weight; check the block size in the config's quantization_config"
    )
