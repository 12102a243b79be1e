"""A model's tensors, read a few rows at a time.

Rows are read with `pread`, never mapped: mapped pages would count against the process beside their packed copy, and a
file that changed under a mapping would kill it without a word.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source import open_source
from lockstep.proto.source.interface import TensorLocation
from lockstep.shard.weights import blocks

WIDE_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FLOAT_DTYPES = WIDE_DTYPES | {"F8_E4M3": torch.float8_e4m3fn}
DTYPES = FLOAT_DTYPES | {"I8": torch.int8, "U8": torch.uint8, "I32": torch.int32}
# The least bit pattern of each type, without its sign, that is an infinity or a NaN.
NOT_FINITE = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80, "F8_E4M3": 0x7F}
PIECE_BYTES = 1 << 19  # read at once: few enough to be checked or hashed from the cache
PIECE_VALUES = 1 << 17  # dequantized at once
MAX_HASHING_THREADS = 8
# How a tensor's name starts depends on what saved it: a bare model, one with a head, a multimodal one, or PEFT.
WRAPPERS = re.compile(
    r"^((model|base_model|backbone|language_model|text_model|transformer|gpt_neox|bert|roberta|mpnet|distilbert)\.)+"
    r"|(?<=vision_tower\.)vision_model\."
)
OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # from BERT's first release
VISION = (
    *("vision_tower.", "vision_model.", "visual.", "vision_embedder."),
    *("multi_modal_projector.", "connector.", "embed_vision."),
)
AUDIO = ("audio_tower.", "embed_audio.")


@dataclass(frozen=True)
class Stored(TensorLocation):
    expert: int | None = None  # if it is one slice of the tensor of that name

    @property
    def has_blocks(self) -> bool:
        """If so, it reads as float32."""
        return blocks.is_block_type(self.dtype_name)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.has_blocks else DTYPES[self.require(DTYPES).dtype_name]

    def require(self, dtype_names: Collection[str]) -> Self:
        if ("F32" if self.has_blocks else self.dtype_name) not in dtype_names:
            raise StartupError(
                f"the tensor {self.name} is stored as {self.dtype_name}, not {' or '.join(dtype_names)}; "
                "check that the config's quantization_config describes these weights"
            )
        return self

    def of_expert(self, expert: int | None) -> "Stored":
        if expert is None:
            return self
        size = self.num_bytes // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + expert * size, num_bytes=size, expert=expert)

    def read_rows(self, first: int, out: Tensor) -> Tensor:
        """Fill `out`, a contiguous tensor of its `dtype`, with the rows from `first` on."""
        if not out.numel():
            return out
        rows = out.view(-1, math.prod(self.shape[1:]))
        step = max(PIECE_VALUES // rows.shape[1], 1)
        if self.has_blocks:
            for index, piece in enumerate(rows.split(step)):
                piece.copy_(self._dequantized(self._read_bytes(first + index * step, len(piece))))
        else:
            self._read_into(first, rows.view(torch.uint8).numpy())
        if self.column_order is not None:
            order = torch.tensor(self.column_order)
            for piece in rows.split(step):
                piece.copy_(piece[:, order])
        return out

    def read_blocks(self, first: int, out: Tensor, skipped_bytes: int = 0) -> None:
        """Fill `out` with rows in the type that they are served in, from that far into each, in the stored columns."""
        if blocks.is_native(self.dtype_name) and out.shape[1] == self._row_bytes:
            return self._read_into(first, out.numpy())
        served, step = blocks.served_type(self.dtype_name), max(PIECE_VALUES // self.shape[1], 1)
        for index, piece in enumerate(out.split(step) if len(out) else ()):
            rows = self._read_bytes(first + index * step, len(piece))
            if self.dtype_name == "Q3_K":
                rows = blocks.widen_q3_k(rows)
            elif self.dtype_name != served.name:
                rows = blocks.requantize(self._dequantized(rows), served)
            self._require_finite(bool(blocks.scale_peaks(rows, served).isfinite().all()))
            piece.copy_(rows[:, skipped_bytes : skipped_bytes + out.shape[1]])

    def scale_peaks(self, rows: range) -> Tensor:
        """Of blocks that are served as they are."""
        step, served = max(PIECE_BYTES // self._row_bytes, 1), blocks.served_type(self.dtype_name)
        pieces = (self._read_bytes(first, min(step, rows.stop - first)) for first in rows[::step])
        return torch.cat([blocks.scale_peaks(piece, served) for piece in pieces])

    def chunks(self, rows: range, step: int) -> Iterator[Tensor]:
        for first in rows[::step]:
            yield self.read_rows(first, torch.empty(min(step, rows.stop - first), self.shape[1], dtype=self.dtype))

    def read(self) -> Tensor:
        return self.read_rows(0, torch.empty(self.shape, dtype=self.dtype))

    def read_floats(self) -> Tensor:
        """The whole of a small tensor, as float32."""
        values = self.require(FLOAT_DTYPES).read().float()
        if self.undo:
            with np.errstate(all="ignore"):
                values = torch.from_numpy(self.undo(values.numpy())).float()
            self._require_finite(bool(values.isfinite().all()))
        return values

    def read_integers(self) -> Tensor:
        """The whole of a small int64 tensor, flattened."""
        data = self._read(np.empty(self.require(["I64"]).num_bytes, np.uint8), self.offset)
        return torch.from_numpy(data).view(torch.int64)

    def read_scalar(self) -> float:
        """Unlike other values, it need not be finite."""
        data = self._read(np.empty(self.num_bytes, np.uint8), self.offset)
        return float(torch.from_numpy(data).view(self.require(WIDE_DTYPES).dtype))

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128(f"{self.name} {self.dtype_name} {self.shape}".encode())
        buffer = np.empty(PIECE_BYTES, np.uint8)
        for start in range(0, self.num_bytes, PIECE_BYTES):
            digest.update(self._read(buffer[: self.num_bytes - start], self.offset + start).data)
        return digest.digest()

    @property
    def _row_bytes(self) -> int:
        return self.num_bytes // self.shape[0]

    def _dequantized(self, rows: Tensor) -> Tensor:
        values = blocks.dequantize(rows, self.dtype_name)
        self._require_finite(blocks.is_native(self.dtype_name) or bool(values.isfinite().all()))
        return values

    def _read_bytes(self, first: int, count: int) -> Tensor:
        rows = torch.empty(count, self._row_bytes, dtype=torch.uint8)
        self._read_into(first, rows.numpy())
        return rows

    def _read_into(self, first: int, out: np.ndarray) -> None:
        """`out` has the bytes of each row."""
        step = max(PIECE_BYTES // out.shape[1], 1)
        if self.row_order is None:
            for start in range(0, len(out), step):
                self._read_checked(first + start, out[start : start + step])
            return
        places = np.array(self.row_order[first : first + len(out)], np.int64)
        for piece in np.unique(pieces := places // step):
            wanted = places[own := np.flatnonzero(pieces == piece)]
            low, high = int(wanted.min()), int(wanted.max())
            out[own] = self._read_checked(low, np.empty((high + 1 - low, out.shape[1]), np.uint8))[wanted - low]

    def _read_checked(self, first: int, out: np.ndarray) -> np.ndarray:
        data = self._read(out.reshape(-1), self.offset + first * out.shape[1])
        if blocks.is_native(self.dtype_name):
            peaks = blocks.scale_peaks(torch.from_numpy(out), blocks.served_type(self.dtype_name))
            self._require_finite(bool(peaks.isfinite().all()))
        elif limit := NOT_FINITE.get(self.dtype_name):
            # As integers, which is several times as fast: first the positive values, then the negative ones.
            width = self.dtype.itemsize
            negative_limit = limit + (1 << 8 * width - 1)
            self._require_finite(data.view(f"i{width}").max() < limit and data.view(f"u{width}").max() < negative_limit)
        return out

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            raise StartupError(
                f"the tensor {self.name} holds values that are not finite; "
                "download the checkpoint again, or choose another"
            )

    def _read(self, out: np.ndarray, offset: int) -> np.ndarray:
        rest = out.data
        while rest:
            try:
                count = os.preadv(self.file.fileno(), [rest], offset)
            except OSError as error:
                raise StartupError(f"cannot read {self.file.name}: {error.strerror}; check its disk") from None
            if count == 0:
                raise StartupError(f"{self.file.name} shrank while it was being read; start again once it is whole")
            rest, offset = rest[count:], offset + count
        return out


class Checkpoint:
    def __init__(
        self, folder: Path, locate: Callable[[ExitStack], list[TensorLocation]] | None = None, vision: bool = False
    ) -> None:
        """`locate` is for tensors that are not a model's. Those of a vision tower are left out unless asked for."""
        left_out = AUDIO if vision else AUDIO + VISION
        self.folder, locate = folder, locate or open_source(folder).tensors
        with ExitStack() as files:
            found = [each for each in locate(files) if not unwrapped(each.name).startswith(left_out)]
            self._files = files.pop_all()
        self.tensors = {each.name: Stored(**vars(each)) for each in found}
        self._unwrapped = {unwrapped(_renamed(name)): stored for name, stored in self.tensors.items()}
        self._opened_as = self._versions()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def get(self, name: str) -> Stored | None:
        return self.tensors.get(name) or self._unwrapped.get(unwrapped(name))

    def find(self, name: str, shape: tuple[int, ...] | None, remedy: str | None = None) -> Stored:
        if not (stored := self.get(name)):
            remedy = remedy or "check that its config and any --config-override belong to these weights"
            raise StartupError(f"the checkpoint in {self.folder} has no tensor {name}; {remedy}")
        if shape not in (None, stored.shape):
            raise StartupError(
                f"the tensor {name} is shaped {list(stored.shape)}, but the config calls for {list(shape or ())}; "
                "check that the config and any --config-override belong to these weights"
            )
        return stored

    @contextmanager
    def hashing(self) -> Iterator[Callable[[], str]]:
        """Hashes every byte of every tensor, in threads beside the loading, and gives a function that waits for it.

        The digest does not depend on how the tensors are split into files. It is never cached, so it cannot be stale.
        """
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_HASHING_THREADS), "hashing")
        digests = pool.map(Stored.digest, (self.tensors[name] for name in sorted(self.tensors)))

        def result() -> str:
            digest = xxhash.xxh3_128_hexdigest(b"".join(digests))
            self.check_unchanged()
            return digest

        try:
            yield result
        finally:
            pool.shutdown(cancel_futures=True)

    def check_unchanged(self) -> None:
        if self._versions() != self._opened_as:
            raise StartupError(f"the weights in {self.folder} changed while they were being read; start again")

    def _versions(self) -> dict[BinaryIO, int]:
        return {file: os.fstat(file.fileno()).st_mtime_ns for file in {each.file for each in self.tensors.values()}}


def stored_dtype(folder: Path) -> torch.dtype:
    """The type of the weights, for a config that names none. A plan made without them assumes the commonest."""
    wide = []
    with suppress(StartupError), Checkpoint(folder) as checkpoint:  # loading reports what is wrong with them
        # Beside blocks, float32 is the type of norms and routers, and says nothing about the model.
        quantized = any(stored.has_blocks for stored in checkpoint.tensors.values())
        names = WIDE_DTYPES.keys() - {"F32"} if quantized else WIDE_DTYPES
        wide = [stored for stored in checkpoint.tensors.values() if stored.dtype_name in names]
    return max(wide, key=lambda stored: stored.num_bytes).dtype if wide else torch.bfloat16


def _renamed(name: str) -> str:
    return next((name.removesuffix(old) + new for old, new in OLD_NAMES.items() if name.endswith(old)), name)


def is_vision(name: str) -> bool:
    return unwrapped(name).startswith(VISION)


def unwrapped(name: str) -> str:
    return WRAPPERS.sub("", name)
