"""Gemma 3 squeezes an image into a square. Gemma 4 keeps its shape, and scales it up or down to a budget of rows."""

import math
from dataclasses import dataclass, replace
from typing import cast

from lockstep.proto.source.images.processor import (
    BILINEAR,
    Channels,
    Cut,
    ImageFiles,
    ImageProcessor,
    Layout,
    Pixels,
    Size,
    token_id,
)

_LOW_DETAIL_ROWS = 70  # the least budget that Gemma 4 was trained with


@dataclass(frozen=True, kw_only=True)
class Gemma3(ImageProcessor):
    side: int  # in pixels
    end_id: int

    def layout(self, size: Size) -> Layout:
        ids = (self.marker_id, *(self.placeholder_id,) * self.max_rows, self.end_id)
        return Layout(("\n\n", *ids, "\n\n"), (Cut(Size(self.side, self.side), self.max_rows),))

    def low_detail_layout(self, size: Size) -> Layout:
        return self.layout(size)  # a smaller image would cost the same


@dataclass(frozen=True, kw_only=True)
class Gemma4(ImageProcessor):
    cell: int  # the side of the square that gives one row, in pixels
    start_id: int
    end_id: int

    def layout(self, size: Size) -> Layout:
        # This rounds as transformers does, in the same floating-point steps.
        factor = math.sqrt(self.max_rows * self.cell**2 / (size.height * size.width))
        down, across = (math.floor(factor * side / self.cell) for side in size)
        if not down * across:
            line = min(max(size) // min(size), self.max_rows)
            down, across = (1, line) if size.width > size.height else (line, 1)
        unit = Cut(Size(down * self.cell, across * self.cell), down * across)
        return Layout((self.start_id, *(self.placeholder_id,) * unit.rows, self.end_id), (unit,))

    def low_detail_layout(self, size: Size) -> Layout:
        return replace(self, max_rows=min(self.max_rows, _LOW_DETAIL_ROWS)).layout(size)


def gemma3(files: ImageFiles) -> Gemma3:
    config, vision = files.config, files.config.child("vision_config")
    side, patch = vision.integer("image_size", 224), vision.integer("patch_size", 16)
    return Gemma3(
        pixels=Pixels.read(files.image_processor, BILINEAR),
        patch=patch,
        max_patches=(side // patch) ** 2,
        max_rows=config.integer("mm_tokens_per_image", 256),
        bidirectional=True,
        placeholder_id=token_id(config, "image", 262144),
        marker_id=token_id(config, "boi", 255999),
        side=side,
        end_id=token_id(config, "eoi", 256000),
    )


def gemma4(files: ImageFiles) -> Gemma4:
    config, vision = files.config, files.config.child("vision_config")
    patch, pooling = vision.integer("patch_size", 16), vision.integer("pooling_kernel_size", 3)
    cell, unified = patch * pooling, config.text("model_type") == "gemma4_unified"
    if unified:  # it pools nothing: its patches are that large
        patch, pooling = cell, 1
    mask = config.child("text_config").values.get("use_bidirectional_attention", "vision" if unified else None)
    rows = min(files.image_processor.integer("max_soft_tokens", 280), max(files.max_patches // pooling**2, 1))
    image_id = token_id(config, "image", 258880)
    pixels = Pixels.read(files.image_processor, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0), normalize=False)
    return Gemma4(
        pixels=pixels if unified else _centred(pixels),
        patch=patch,
        max_patches=rows * pooling**2,
        max_rows=rows,
        bidirectional=mask == "vision",
        placeholder_id=image_id,
        marker_id=image_id,
        cell=cell,
        start_id=token_id(config, "boi", 255999),
        end_id=token_id(config, "eoi", 258882),
    )


def _centred(pixels: Pixels) -> Pixels:
    """Gemma 4's tower starts by turning each value x into 2x - 1."""
    half = cast(Channels, tuple(each / 2 for each in pixels.std))
    return replace(pixels, mean=cast(Channels, tuple(map(sum, zip(pixels.mean, half, strict=True)))), std=half)
