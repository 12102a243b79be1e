"""Qwen's sizes, against transformers' own arithmetic."""

import random

import pytest

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.images.processor import ImageFiles, Size
from lockstep.proto.source.images.qwen import qwen

PUBLISHED = {
    "Qwen2.5-VL": {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2},
    "Qwen3.5": {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16, "merge_size": 2},
    "narrow": {"size": {"longest_edge": 9000, "shortest_edge": 100}, "min_pixels": 8000, "patch_size": 14},
}


def read(settings, max_patches, **vision):
    config = Fields({"model_type": "qwen3_vl", "vision_config": vision})
    return qwen(ImageFiles(config, Fields(settings, source="preprocessor_config.json"), Fields({}), max_patches))


def sizes():
    generator = random.Random(0)
    drawn = (Size(*(round(2 ** generator.uniform(0, 13)) for _ in "hw")) for _ in range(3000))
    return [Size(1, 1), Size(1, 200), Size(6000, 8000), *(size for size in drawn if max(size) <= 200 * min(size))]


@pytest.mark.parametrize("name", PUBLISHED)
def test_sizes_are_those_of_transformers(name):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

    ours, theirs = read(PUBLISHED[name], 1 << 20), Qwen2VLImageProcessorPil(**PUBLISHED[name])
    cell = theirs.patch_size * theirs.merge_size
    for size in sizes():
        (unit,) = ours.layout(size).units
        assert unit.size == smart_resize(*size, cell, theirs.size.shortest_edge, theirs.size.longest_edge)


@pytest.mark.parametrize("max_patches", [4, 30, 256, 4096])
@pytest.mark.parametrize("name", PUBLISHED)
def test_no_image_passes_the_limit(name, max_patches):
    processor = read(PUBLISHED[name], max_patches)
    for size in sizes():
        tokens, (unit,), _ = processor.layout(size)
        patches = unit.size.height * unit.size.width // processor.patch**2
        assert 0 < 4 * len(tokens) == 4 * unit.rows == patches <= processor.max_patches <= max_patches


def test_a_sliver_is_refused():
    with pytest.raises(ValueError, match=r"402 x 2 pixels.*crop or pad it"):
        read(PUBLISHED["Qwen3.5"], 4096).layout(Size(2, 402))


def test_a_processor_of_another_model_is_refused():
    with pytest.raises(StartupError, match=r"patch_size in preprocessor_config\.json is 14, but must be 16"):
        read(PUBLISHED["Qwen2.5-VL"], 4096, patch_size=16)
