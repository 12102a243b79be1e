"""How LFM2-VL cuts an image. The sizes are those of transformers' processor, which needs torchvision to run."""

import pytest

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.images.lfm import lfm2
from lockstep.proto.source.images.processor import ImageFiles, Size


def processor(max_patches=4096, outer=None, **settings):
    return lfm2(ImageFiles(Fields({}), Fields(settings), Fields(outer or {}), max_patches))


@pytest.mark.parametrize(
    ("size", "tiles", "whole"),
    [
        ((1, 1), (0, 0), (256, 256)),
        ((10, 1990), (0, 0), (32, 3616)),
        ((16, 2500), (0, 0), (32, 2496)),
        ((300, 200), (0, 0), (320, 224)),
        ((720, 720), (0, 0), (512, 512)),
        ((760, 760), (2, 2), (512, 512)),
        ((1600, 1600), (3, 3), (512, 512)),
        ((1080, 1920), (2, 4), (384, 672)),
        ((4000, 3000), (3, 2), (576, 416)),
        ((400, 5000), (1, 10), (128, 1792)),
    ],
)
def test_the_units_are_transformers(size, tiles, whole):
    layout, (down, across) = processor().layout(Size(*size)), tiles
    assert [unit.size for unit in layout.units] == [(512, 512)] * down * across + [whole]
    assert layout.resizes == (((512 * down, 512 * across),) if down else ())
    assert layout.tokens.count(396) == sum(unit.rows for unit in layout.units)
    assert len(layout.units) <= processor().max_units


def test_the_settings_and_the_limit_on_patches_hold():
    large = Size(1080, 1920)
    assert len(processor(use_thumbnail=False).layout(large).units) == 8
    assert set(processor(outer={"use_image_special_tokens": False}).layout(large).tokens) == {396}
    small = processor(256, do_image_splitting=False)
    assert small.max_patches == 256
    assert all(small.layout(size).units[0].rows <= 64 for size in (large, Size(10, 1990)))
    for key, value in {"tile_size": 500, "min_tiles": 11, "encoder_patch_size": 14}.items():
        with pytest.raises(StartupError, match=key):
            processor(**{key: value})
