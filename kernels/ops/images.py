"""Declares what turns pixels into rows, and puts those among the tokens."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Count
from lockstep.kernels.ops.base import Backend, Rows, op


class ImageOps(Backend):
    @op
    def place_rows(
        self,
        store: Annotated[Tensor, "act[_, N] | f32[_, N] strided"],
        rows: Annotated[Tensor, "i32[T]"],
        out: Rows,
        live: Count,
        add: bool = False,
    ) -> None:
        """out[t] becomes store[rows[t] - 1], or with `add` gains it. Where rows[t] is 0, out[t] keeps its bits."""

    @op
    def mix_rows(
        self,
        x: Annotated[Tensor, "act[_, N] | f32[_, N] strided"],
        rows: Annotated[Tensor, "i32[T, K]"],
        weights: Annotated[Tensor, "f32[T, K]"],
        out: Rows,
        live: Count,
        add: bool = False,
    ) -> None:
        """out[t] becomes the sum of x[rows[t, j]] * weights[t, j] in the order of j, or with `add` gains it."""

    @op
    def convolve_rows(
        self,
        x: Annotated[Tensor, "act[_, N]"],
        neighbours: Annotated[Tensor, "i32[T, K]"],
        taps: Annotated[Tensor, "f32[K, N]"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """out[t] = the sum of x[neighbours[t, j] - 1] * taps[j] in the order of j. A neighbour of 0 is left out."""

    @op
    def patchify(
        self,
        pixels: Annotated[Tensor, "u8[H, W, 3]"],
        size: Annotated[int, "0 < size <= min(H, W)"],
        levels: Annotated[Tensor, "f32[3, 256]"],
        patches: Annotated[Tensor, "i32[T]"],
        out: Annotated[Tensor, "act[T, 3 * frames * size * size]"],
        live: Count,
        frames: Annotated[int, "frames > 0"] = 1,
        channels_last: bool = False,
    ) -> None:
        """out[t] = square number patches[t] of the picture, with byte b of channel c turned into levels[c, b].

        Squares are numbered by rows, W // size to a row, and repeated for each of a video's `frames`. A row of `out` is
        [channel, frame, y, x], as a convolution's weight is, or [frame, y, x, channel] if `channels_last`.
        """
