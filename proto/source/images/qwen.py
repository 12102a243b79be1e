"""Qwen2-VL and its successors: the whole image is one unit, at about its own size and shape."""

import math
from dataclasses import dataclass

from lockstep.proto.source.images.processor import (
    CLIP_MEAN,
    CLIP_STD,
    Cut,
    ImageFiles,
    ImageProcessor,
    Layout,
    Pixels,
    Size,
)

_OLDER_IDS, _NEWER_IDS = (151655, 151652, 151653), (248056, 248053, 248054)  # where a config names none
_MAX_ASPECT = 200


@dataclass(frozen=True, kw_only=True)
class Qwen(ImageProcessor):
    merge: int  # a square of this many patches a side gives one row
    min_pixels: int
    max_pixels: int

    def layout(self, size: Size) -> Layout:
        if max(size) / min(size) > _MAX_ASPECT:
            raise ValueError(
                f"it is {size.width} x {size.height} pixels, and this model reads no image with one side over "
                f"{_MAX_ASPECT} times the other; crop or pad it"
            )
        cell = self.patch * self.merge
        grid = self._grid(size, cell)
        # Rounding up can pass the limit, which transformers allows and the memory plan does not.
        short = min(*grid, math.isqrt(self.max_rows))
        long = min(max(grid), self.max_rows // short)
        down, across = (long, short) if grid[0] > grid[1] else (short, long)
        unit = Cut(Size(down * cell, across * cell), down * across, grid=Size(down, across))
        return Layout((self.placeholder_id,) * unit.rows, (unit,))

    def _grid(self, size: Size, cell: int) -> list[int]:
        """Rounds as transformers does, in the same floating-point steps."""
        area, nearest = size.height * size.width, [round(side / cell) for side in size]
        rounded_area = math.prod(nearest) * cell**2
        if rounded_area > self.max_pixels:
            return [max(math.floor(side / math.sqrt(area / self.max_pixels) / cell), 1) for side in size]
        if rounded_area < self.min_pixels:
            return [math.ceil(side * math.sqrt(self.min_pixels / area) / cell) for side in size]
        return nearest


def qwen(files: ImageFiles) -> Qwen:
    config, processor, vision = files.config, files.image_processor, files.config.child("vision_config")
    patch, merge = processor.integer("patch_size", 14), processor.integer("merge_size", 2)
    for key, value, its_key in (("patch_size", patch, "patch_size"), ("merge_size", merge, "spatial_merge_size")):
        if (expected := vision.integer(its_key, value)) != value:
            raise processor.invalid(key, f"{expected}, as in the model's config")

    # The "edges" are areas.
    size, cell_pixels, most_rows = processor.child("size"), (patch * merge) ** 2, max(files.max_patches // merge**2, 1)
    least = processor.integer("min_pixels", size.integer("shortest_edge", 56 * 56))
    most = processor.integer("max_pixels", size.integer("longest_edge", 28 * 28 * 1280))
    if not processor.flag("do_resize", True):
        least, most = 1, most_rows * cell_pixels
    least, most = (min(each, most_rows * cell_pixels) for each in (least, most))
    # Rounding each side up adds at most a line of cells along each.
    cells = max(least, most) / cell_pixels
    max_rows = min(most_rows, math.ceil(cells + math.sqrt(cells * _MAX_ASPECT) + math.sqrt(cells) + 1))

    usual_ids = _NEWER_IDS if config.text("model_type").startswith(("qwen3_5", "qwen4")) else _OLDER_IDS
    image_id, start_id, end_id = (
        config.integer(f"{name}_token_id", usual, minimum=0)
        for name, usual in zip(("image", "vision_start", "vision_end"), usual_ids, strict=True)
    )
    return Qwen(
        pixels=Pixels.read(processor, mean=CLIP_MEAN, std=CLIP_STD),
        patch=patch,
        max_patches=max_rows * merge**2,
        max_rows=max_rows,
        placeholder_id=image_id,
        marker_id=image_id,
        before=(start_id,),
        after=(end_id,),
        merge=merge,
        min_pixels=least,
        max_pixels=most,
    )
