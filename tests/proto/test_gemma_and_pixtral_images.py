"""Gemma 4's and Mistral 3's sizes, against transformers' own arithmetic."""

import random

import numpy as np
import pytest

from lockstep.proto.source.fields import Fields
from lockstep.proto.source.images import PROCESSORS
from lockstep.proto.source.images.processor import ImageFiles, Size

GENERATOR = random.Random(0)
SIZES = [Size(1, 1), Size(1, 9000), Size(9000, 1), Size(6000, 8000)]
SIZES += [Size(*(round(2 ** GENERATOR.uniform(0, 13)) for _ in "hw")) for _ in range(500)]
MISTRAL_SMALL = {"size": {"longest_edge": 1540}}


def read(kind, settings, max_patches=1 << 20):
    config = Fields({"model_type": kind, "vision_config": {"patch_size": 14 if kind == "mistral3" else 16}})
    return PROCESSORS[kind](ImageFiles(config, Fields(settings), Fields({}), max_patches))


@pytest.mark.parametrize("rows", [70, 280, 1120])
@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
def test_gemma_4s_sizes_are_those_of_transformers(kind, rows):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    processor = read(kind, {"max_soft_tokens": rows})
    for size in SIZES:
        assert processor.layout(size).units[0].size == get_aspect_ratio_preserving_size(*size, 16, 9 * rows, 3)


def test_pixtrals_sizes_are_those_of_transformers_but_never_empty():
    from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

    processor = read("mistral3", MISTRAL_SMALL)
    for size in SIZES:
        theirs = get_resize_output_image_size(np.broadcast_to(0, (*size, 3)), 1540, 28, "channels_last")
        assert processor.layout(size).units[0].size == tuple(max(side, 28) for side in theirs)


@pytest.mark.parametrize("max_patches", [9, 30, 256, 4096])
@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified", "mistral3"])
def test_no_image_passes_the_limit(kind, max_patches):
    processor = read(kind, MISTRAL_SMALL, max_patches)
    for layout in (lay_out(size) for size in SIZES for lay_out in (processor.layout, processor.low_detail_layout)):
        (unit,) = layout.units
        assert 0 < layout.tokens.count(processor.placeholder_id) == unit.rows <= processor.max_rows
        assert unit.size.height * unit.size.width // processor.patch**2 <= processor.max_patches <= max_patches
