"""Mistral 3: the whole image is one unit, at its own size if that fits. A token ends each line of its rows."""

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
    token_id,
)


@dataclass(frozen=True, kw_only=True)
class Pixtral(ImageProcessor):
    cell: int  # the side of the square that gives one row, in pixels
    bounds: Size
    line_end: str
    end: str

    def layout(self, size: Size) -> Layout:
        # This rounds as transformers does, in the same floating-point steps.
        ratio = max(size.height / self.bounds.height, size.width / self.bounds.width, 1)
        down, across = (max(math.ceil(math.floor(side / ratio) / self.cell), 1) for side in size)
        if down * across > self.max_rows:
            factor = math.sqrt(self.max_rows / (down * across))
            down, across = (min(max(math.floor(side * factor), 1), self.max_rows) for side in (down, across))
        line: tuple[int | str, ...] = (*(self.placeholder_id,) * across, self.line_end)
        lines = line * down
        return Layout((*lines[:-1], self.end), (Cut(Size(down * self.cell, across * self.cell), down * across),))


def pixtral(files: ImageFiles) -> Pixtral:
    config, size = files.config, files.image_processor.child("size")
    patch, merge = config.child("vision_config").integer("patch_size", 16), config.integer("spatial_merge_size", 2)
    bounds = Size(*(size.integer("longest_edge", size.integer(side, 1024)) for side in Size._fields))
    rows = min(math.prod(math.ceil(side / (patch * merge)) for side in bounds), max(files.max_patches // merge**2, 1))
    image_id = token_id(config, "image", 10)
    return Pixtral(
        pixels=Pixels.read(files.image_processor, mean=CLIP_MEAN, std=CLIP_STD),
        patch=patch,
        max_patches=rows * merge**2,
        max_rows=rows,
        placeholder_id=image_id,
        marker_id=image_id,
        cell=patch * merge,
        bounds=bounds,
        line_end=files.processor.text("image_break_token", "[IMG_BREAK]"),
        end=files.processor.text("image_end_token", "[IMG_END]"),
    )
