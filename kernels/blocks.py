"""GGML's block types. A row of weights is a run of blocks, which hold their codes and scales side by side.

Every type is one form: a weight is its level times its group's scale, plus its group's offset if the type has any.
"""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice those of e2m1
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockForm(NamedTuple):
    size: int  # the weights in a block
    bytes: int  # of a block
    bits: int  # of a code
    zero: int = 0  # a level is its code less this,
    table: tuple[int, ...] | None = None  # or else its entry here
    offsets: bool = False
    group: int = 32  # the weights that share a scale

    @property
    def two_level(self) -> bool:
        """Whether a group's scale and offset are small integers times its block's."""
        return self.size > self.group


class BlockType(enum.IntEnum):
    """With GGML's names and numbers."""

    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ4_NL = 20
    IQ4_XS = 23
    MXFP4 = 39

    @property
    def form(self) -> BlockForm:
        return _FORMS[self]


_FORMS = {
    BlockType.Q4_0: BlockForm(32, 18, 4, zero=8),
    BlockType.Q4_1: BlockForm(32, 20, 4, offsets=True),
    BlockType.Q5_0: BlockForm(32, 22, 5, zero=16),
    BlockType.Q5_1: BlockForm(32, 24, 5, offsets=True),
    BlockType.Q8_0: BlockForm(32, 34, 8, zero=128),
    BlockType.Q4_K: BlockForm(256, 144, 4, offsets=True),
    BlockType.Q5_K: BlockForm(256, 176, 5, offsets=True),
    BlockType.Q6_K: BlockForm(256, 210, 6, zero=32, group=16),
    BlockType.IQ4_NL: BlockForm(32, 18, 4, table=IQ4_VALUES),
    BlockType.IQ4_XS: BlockForm(256, 136, 4, table=IQ4_VALUES),
    BlockType.MXFP4: BlockForm(32, 17, 4, table=FP4_VALUES),
}


class BlockFields(NamedTuple):
    """Rows of blocks, taken apart."""

    form: BlockForm
    codes: Tensor  # uint8 [..., in]
    scales: Tensor  # float16 [..., blocks]. MXFP4's are uint8, and stand for 2 ** (byte - 128)
    offsets: Tensor | None = None  # float16 [..., blocks]
    scale_factors: Tensor | None = None  # int8 [..., groups], with two levels
    offset_factors: Tensor | None = None

    def levels(self) -> Tensor:
        """int8 [..., in]."""
        if self.form.table:
            return torch.tensor(self.form.table, dtype=torch.int8, device=self.codes.device)[self.codes.int()]
        return (self.codes - self.form.zero).view(torch.int8)

    def group_scales(self) -> Tensor:
        """float32 [..., groups], which is exact."""
        if self.scales.dtype == torch.uint8:
            exponents = self.scales.int()
            return torch.where(exponents < 2, 0x200000 << exponents, exponents - 1 << 23).view(torch.float32)
        return self._of_groups(self.scales, self.scale_factors)

    def group_offsets(self) -> Tensor | None:
        return None if self.offsets is None else self._of_groups(self.offsets, self.offset_factors)

    def weights(self) -> Tensor:
        """float32 [..., in]. Only adding the offset rounds."""
        scaled = self.levels().unflatten(-1, (-1, self.form.group)) * self.group_scales()[..., None]
        offsets = self.group_offsets()
        return (scaled if offsets is None else scaled + offsets[..., None]).flatten(-2)

    def _of_groups(self, of_blocks: Tensor, factors: Tensor | None) -> Tensor:
        repeated = of_blocks.float().repeat_interleave(self.form.size // self.form.group, dim=-1)
        return repeated if factors is None else repeated * factors


def split_blocks(rows: Tensor, type: BlockType) -> BlockFields:
    """From uint8 [..., the bytes of a row], on any device."""
    blocks = rows.unflatten(-1, (-1, type.form.bytes))
    fields: list[Any] = [None if part is None else part.flatten(-2) for part in _fields(blocks, type)]
    return BlockFields(type.form, *fields)


def _fields(blocks: Tensor, type: BlockType) -> tuple[Any, ...]:
    def half(at: int) -> Tensor:
        return blocks[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)

    def bits(start: int, stop: int, width: int, run: int) -> Tensor:
        """Each run of bytes holds that many fields in its lowest bits, the next as many above them, and so on."""
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=blocks.device)[:, None]
        return (blocks[..., start:stop].unflatten(-1, (-1, 1, run)) >> shifts & (1 << width) - 1).flatten(-3)

    match type:
        case BlockType.Q4_0 | BlockType.IQ4_NL:
            return bits(2, 18, 4, 16), half(0)
        case BlockType.Q4_1:
            return bits(4, 20, 4, 16), half(0), half(2)
        case BlockType.Q5_0:
            return bits(6, 22, 4, 16) | bits(2, 6, 1, 1) << 4, half(0)
        case BlockType.Q5_1:
            return bits(8, 24, 4, 16) | bits(4, 8, 1, 1) << 4, half(0), half(2)
        case BlockType.Q8_0:
            return blocks[..., 2:] ^ 128, half(0)
        case BlockType.Q4_K | BlockType.Q5_K:
            codes = bits(16, 144, 4, 32) if type == BlockType.Q4_K else bits(48, 176, 4, 32) | bits(16, 48, 1, 32) << 4
            early, late = blocks[..., 4:12] & 63, bits(12, 16, 4, 4) | blocks[..., 4:12] >> 6 << 4
            factors = torch.cat([early.unflatten(-1, (2, 4)), late.unflatten(-1, (2, 4))], dim=-1).view(torch.int8)
            return codes, half(0), -half(2), *factors.unbind(-2)
        case BlockType.Q6_K:
            codes = bits(0, 128, 4, 64) | bits(128, 192, 2, 32) << 4
            return codes, half(208), None, blocks[..., 192:208].view(torch.int8)
        case BlockType.IQ4_XS:
            factors = (bits(4, 8, 4, 1) | bits(2, 4, 2, 1) << 4).view(torch.int8) - 32
            return bits(8, 136, 4, 16), half(0), None, factors
        case BlockType.MXFP4:
            return bits(1, 17, 4, 16), blocks[..., :1]
