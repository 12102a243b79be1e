"""GGML's block types against the `gguf` package, whose dequantizers define them."""

import gguf
import numpy as np
import pytest
import torch

from lockstep.kernels.blocks import BlockType, split_blocks
from lockstep.kernels.cpu.ops import packed_bytes
from lockstep.kernels.layouts import WeightFormat

pytestmark = pytest.mark.parametrize("type", BlockType, ids=lambda type: type.name)


def test_any_bytes_mean_what_they_mean_to_gguf(type):
    rows = torch.randint(256, (2, 300, 3 * type.form.bytes), generator=torch.Generator().manual_seed(1)).byte()
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType(type))
    np.testing.assert_array_equal(split_blocks(rows, type).weights(), expected)


def test_packed_blocks_take_at_most_3_percent_more_than_in_the_file(type):
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type.name]]
    assert 1 <= packed_bytes(64, 512, WeightFormat.of_blocks(type)) / (64 * 512 // size * block_bytes) <= 1.03
