"""LFM2-VL and LFM3-VL. Both size a whole image as Qwen does, and LFM2-VL puts tiles before a large one."""

import math
from dataclasses import dataclass, replace

from lockstep.proto.source.fields import Fields
from lockstep.proto.source.images.processor import BILINEAR, Cut, ImageFiles, Layout, Pixels, Size, token_id
from lockstep.proto.source.images.qwen import Qwen, qwen

_LFM3_IDS = {"image_token_id": 125030, "vision_start_token_id": 125009, "vision_end_token_id": 125010}
_MAX_TILES = 64


@dataclass(frozen=True, kw_only=True)
class Lfm3(Qwen):
    def layout(self, size: Size) -> Layout:
        """The decoder's rope has one axis."""
        layout = super().layout(size)
        return layout._replace(units=tuple(unit._replace(grid=None) for unit in layout.units))


@dataclass(frozen=True, kw_only=True)
class Lfm2(Lfm3):
    tile: int  # its side, in pixels
    min_tiles: int
    max_tiles: int
    split_pixels: float  # a larger image is cut into tiles
    thumbnail: bool  # the whole image follows its tiles
    labelled: bool  # special tokens frame the image and name its parts

    def layout(self, size: Size) -> Layout:
        (whole,), cell = super().layout(size).units, self.patch * self.merge
        area = math.prod(max(round(side / cell) * cell, self.patch) for side in size)
        if area <= self.split_pixels or self.max_tiles == 1:
            return self._framed([("", whole)])
        (down, across), tile = self._tiles(size), self.tile
        parts = [
            (f"<|img_row_{y + 1}_col_{x + 1}|>" if down * across > 1 else "", _tile(tile, cell, y * tile, x * tile))
            for y in range(down)
            for x in range(across)
        ]
        if self.thumbnail and len(parts) > 1:
            parts.append(("<|img_thumbnail|>", whole._replace(early=True)))
        return self._framed(parts)._replace(resizes=(Size(down * tile, across * tile),))

    def _framed(self, parts: list[tuple[str, Cut]]) -> Layout:
        tokens: list[int | str] = ["<|image_start|>"]
        for label, unit in parts:
            tokens += [label, *(self.placeholder_id,) * unit.rows]
        kept = (each for each in (*tokens, "<|image_end|>") if isinstance(each, int) or (each and self.labelled))
        return Layout(tuple(kept), tuple(unit for _, unit in parts))

    def _tiles(self, size: Size) -> Size:
        """The grid nearest in shape. Of equals, the largest that the image fills by more than half."""
        counts = range(self.min_tiles, self.max_tiles + 1)
        grids = [
            Size(count // across, across) for count in counts for across in range(1, count + 1) if count % across == 0
        ]
        errors = [abs(size.width / size.height - grid.width / grid.height) for grid in grids]
        least = min(errors)
        first, *others = (grid for grid, error in zip(grids, errors, strict=True) if error == least)
        return [first, *(grid for grid in others if 2 * math.prod(size) > math.prod(grid) * self.tile**2)][-1]

    def _grid(self, size: Size, cell: int) -> list[int]:
        """Unlike Qwen's, a thin side counts as one cell from the start."""
        nearest = [max(round(side / cell), 1) for side in size]
        fits = self.min_pixels <= math.prod(nearest) * cell**2 <= self.max_pixels
        return nearest if fits else super()._grid(size, cell)


def lfm3(files: ImageFiles) -> Lfm3:
    return Lfm3(**vars(qwen(replace(files, config=Fields({**_LFM3_IDS, **files.config.values})))))


def lfm2(files: ImageFiles) -> Lfm2:
    config, processor = files.config, files.image_processor
    patch, merge = config.child("vision_config").integer("patch_size", 16), config.integer("downsample_factor", 2)
    for key, usual, expected in (("encoder_patch_size", 16, patch), ("downsample_factor", 2, merge)):
        if processor.integer(key, usual) != expected:
            raise processor.invalid(key, f"{expected}, as in the model's config")
    cell, tile = patch * merge, processor.integer("tile_size", 512)
    max_tiles = (
        processor.integer("max_tiles", 10, maximum=_MAX_TILES) if processor.flag("do_image_splitting", True) else 1
    )
    if max_tiles > 1 and tile % cell:
        raise processor.invalid("tile_size", f"a multiple of {cell}")
    stated_rows = processor.integer("max_image_tokens", 256)
    whole_rows = min(stated_rows, max(files.max_patches // merge**2, 1))
    max_rows, image_id = max(whole_rows, (tile // cell) ** 2 * (max_tiles > 1)), token_id(config, "image", 396)
    return Lfm2(
        pixels=Pixels.read(processor, BILINEAR),
        patch=patch,
        max_patches=max_rows * merge**2,
        max_rows=max_rows,
        max_units=max_tiles + (max_tiles > 1),
        placeholder_id=image_id,
        marker_id=image_id,
        merge=merge,
        min_pixels=min(processor.integer("min_image_tokens", 64), whole_rows) * cell**2,
        max_pixels=whole_rows * cell**2,
        tile=tile,
        min_tiles=processor.integer("min_tiles", 2, maximum=max_tiles) if max_tiles > 1 else 1,
        max_tiles=max_tiles,
        split_pixels=stated_rows * cell**2 * processor.number("max_pixels_tolerance", 2.0),
        thumbnail=processor.flag("use_thumbnail", True),
        labelled=files.processor.flag("use_image_special_tokens", True),
    )


def _tile(side: int, cell: int, top: int, left: int) -> Cut:
    return Cut(Size(side, side), (side // cell) ** 2, (left, top, left + side, top + side))
