"""Launches what turns pixels into rows, and puts those among the tokens."""

from torch import Tensor

from lockstep.kernels.cuda import images
from lockstep.kernels.cuda.ops.base import Launcher


class ImageOps(Launcher):
    def place_rows(self, store: Tensor, rows: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        sizes = store.stride(0), out.stride(0), out.shape[1]
        self._by_column_blocks(images.place_rows, out, store, rows, out, live, *sizes, add)

    def mix_rows(self, x: Tensor, rows: Tensor, weights: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        sizes = x.stride(0), out.stride(0), out.shape[1], rows.shape[1]
        self._by_column_blocks(images.mix_rows, out, x, rows, weights, out, live, *sizes, add)

    def convolve_rows(self, x: Tensor, neighbours: Tensor, taps: Tensor, out: Tensor, live: Tensor) -> None:
        sizes = x.stride(0), out.stride(0), out.shape[1], len(taps)
        self._by_column_blocks(images.convolve_rows, out, x, neighbours, taps, out, live, *sizes)

    def patchify(
        self,
        pixels: Tensor,
        size: int,
        levels: Tensor,
        patches: Tensor,
        out: Tensor,
        live: Tensor,
        frames: int = 1,
        channels_last: bool = False,
    ) -> None:
        form = pixels.shape[1], out.stride(0), size, frames, channels_last
        self._by_column_blocks(images.patchify, out, pixels, levels, patches, out, live, *form)
