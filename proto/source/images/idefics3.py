"""Idefics3 and SmolVLM: square tiles, row by row, and then the whole image at a tile's size."""

import math
from dataclasses import dataclass, replace

from lockstep.proto.source.images.processor import LANCZOS, Cut, ImageFiles, ImageProcessor, Layout, Pixels, Size

_LONGEST_EDGE = 4096  # whatever the processor's file says
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True, kw_only=True)
class Idefics3(ImageProcessor):
    tile: int  # its side, in pixels
    longest_edge: int
    resizes: bool  # else only an image above that edge is scaled to it
    splits: bool

    def layout(self, size: Size) -> Layout:
        tile, rows = self.tile, (self.placeholder_id,) * self.max_rows
        scaled = _with_edge(size, self.longest_edge) if self.resizes or max(size) > self.longest_edge else size
        whole = Cut(Size(tile, tile), self.max_rows)
        ending: tuple[int | str, ...] = (_AROUND, _WHOLE, *rows, _AROUND)
        down, across = _tiles(scaled, tile) if self.splits else (1, 1)
        if down * across == 1:
            return Layout(ending, (whole,), (scaled,))
        tokens: list[int | str] = []
        units = []
        for row in range(down):
            for column in range(across):
                tokens += [_AROUND, f"<row_{row + 1}_col_{column + 1}>", *rows]
                units.append(whole._replace(box=(column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)))
            tokens.append("\n")
        return Layout((*tokens, "\n", *ending), (*units, whole), (scaled, Size(down * tile, across * tile)))

    def low_detail_layout(self, size: Size) -> Layout:
        return replace(self, splits=False, resizes=False).layout(size)


def idefics3(files: ImageFiles) -> Idefics3:
    config, processor = files.config, files.image_processor
    tile = processor.child("max_image_size").integer("longest_edge", 364)
    edge = min(processor.child("size").integer("longest_edge", 4 * 364), _LONGEST_EDGE)
    patch, splits = config.child("vision_config").integer("patch_size", 32), processor.flag("do_image_splitting", True)
    image_id = config.integer("image_token_id", 128257, minimum=0)
    return Idefics3(
        pixels=Pixels.read(processor, LANCZOS),
        patch=patch,
        max_patches=(tile // patch) ** 2,
        max_rows=(tile // patch) ** 2 // config.integer("scale_factor", 2) ** 2,
        max_units=math.ceil((edge + 1) // 2 * 2 / tile) ** 2 + 1 if splits else 1,
        placeholder_id=image_id,
        marker_id=image_id,
        tile=tile,
        longest_edge=edge,
        resizes=processor.flag("do_resize", True),
        splits=splits,
    )


# These round as transformers does, in the same floating-point steps.
def _with_edge(size: Size, edge: int) -> Size:
    ratio = size.width / size.height
    short = int(edge / ratio if ratio >= 1 else edge * ratio)
    short = max(short + short % 2, 1)
    return Size(short, edge) if ratio >= 1 else Size(edge, short)


def _tiles(size: Size, tile: int) -> tuple[int, int]:
    ratio, long = size.width / size.height, math.ceil(max(size) / tile)
    short = max(math.ceil(int(long * tile / ratio if ratio >= 1 else long * tile * ratio) / tile), 1)
    return (short, long) if ratio >= 1 else (long, short)
