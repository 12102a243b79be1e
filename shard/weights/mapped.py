"""A table of n-gram embeddings, which is mapped from its files: it is too large to load, and a token reads 16 rows.

Its pages belong to the system's file cache, so the ranks of a host share them, and they give way to other memory.
"""

import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass
from itertools import accumulate, count, takewhile

import torch
from torch import Tensor

from lockstep.kernels.ops.ngrams import NgramTable
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.checkpoint import FLOAT_DTYPES, Checkpoint, Stored
from lockstep.shard.weights.sources import NgramSource

MAP_FIXED = 0x10
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@dataclass(frozen=True)
class StoredTable:
    """Where the rows are, and the small tensors of an `NgramTable`."""

    parts: list[Stored]
    scale: float
    multipliers: Tensor
    heads: Tensor

    @property
    def layout(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(part.dtype_name, part.shape) for part in self.parts]


def find_table(checkpoint: Checkpoint, source: NgramSource) -> StoredTable:
    module = f"{source.module}.ngram_embedding"
    shards = takewhile(checkpoint.get, (f"{module}.shard_{index}.weight" for index in count()))
    parts = [checkpoint.find(name, None) for name in [*shards] or [f"{module}.weight"]]
    for part in parts:
        if part.dtype_name not in FLOAT_DTYPES or part.dtype_name != parts[0].dtype_name:
            raise StartupError(
                f"the tensor {part.name} is stored as {part.dtype_name}; choose a checkpoint whose n-gram table is "
                f"all in one of {', '.join(FLOAT_DTYPES)}"
            )
        checkpoint.find(part.name, (*part.shape[:1], source.width))
    scaled = parts[0].dtype.itemsize == 1
    scale = float(_scalar(checkpoint, f"{module}.weight_scale").read_floats()) if scaled else 1.0

    def integers(name: str, length: int) -> Tensor:
        return checkpoint.find(f"{source.module}.{name}", (length,)).read_integers()

    sizes, firsts = (integers(f"ngram_heads_{name}", source.heads) for name in ("vocab_sizes", "offsets"))
    rows = sum(part.shape[0] for part in parts)
    if (sizes < 1).any() or (firsts < 0).any() or (sizes > rows - firsts).any():
        raise StartupError(
            f"{module} has {rows:,} rows in {len(parts)} tensors, which do not hold those of ngram_heads_offsets and "
            "ngram_heads_vocab_sizes; download the checkpoint again"
        )
    return StoredTable(parts, scale, integers("layer_multipliers", source.longest), torch.stack([sizes, firsts], 1))


def _scalar(checkpoint: Checkpoint, name: str) -> Stored:
    return checkpoint.find(name, () if checkpoint.find(name, None).shape == () else (1,))


class MappedTable:
    """Its addresses stay as they are when other weights replace it, so captured steps stay valid."""

    def __init__(self, stored: StoredTable) -> None:
        self._layout = stored.layout
        spans = (part.num_bytes + -part.num_bytes % mmap.PAGESIZE + mmap.PAGESIZE for part in stored.parts)
        *self._places, size = accumulate(spans, initial=0)
        self._start = _map("the n-gram table", None, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory = (ctypes.c_uint8 * size).from_address(self._start)
        weakref.finalize(memory, _LIBC.munmap, self._start, size).atexit = False
        self.table = NgramTable(
            torch.frombuffer(memory, dtype=stored.parts[0].dtype),
            torch.empty(1),
            torch.empty(len(stored.parts), 2, dtype=torch.int64),
            torch.empty_like(stored.multipliers),
            torch.empty_like(stored.heads),
        )
        self._files: list[_Watched] = []

    def check_fits(self, stored: StoredTable) -> None:
        if stored.layout != self._layout:
            raise StartupError(
                f"the n-gram table of {stored.parts[0].name} is not stored in the tensors and the type of the "
                "launch's; start again with these weights"
            )

    def map(self, stored: StoredTable) -> "MappedTable":
        self.check_fits(stored)
        self._files = [_Watched(file.fileno(), file.name) for file in {part.file for part in stored.parts}]
        first = 0
        for part, place, entry in zip(stored.parts, self._places, self.table.parts, strict=True):
            before, address = part.offset % mmap.PAGESIZE, self._start + place
            if part.num_bytes:
                size, flags = before + part.num_bytes, mmap.MAP_SHARED | MAP_FIXED
                _map(part.file.name, address, size, flags, part.file.fileno(), part.offset - before)
                _LIBC.madvise(address, size, mmap.MADV_RANDOM)
            entry.copy_(torch.tensor([first, place + before]))
            first += part.shape[0]
        self.table.scale.fill_(stored.scale)
        self.table.multipliers.copy_(stored.multipliers)
        self.table.heads.copy_(stored.heads)
        return self

    def check_unchanged(self) -> None:
        """A file that was written would change answers under one fingerprint. It may be renamed or deleted."""
        for file in self._files:
            if file.version() != file.mapped_as:
                raise StartupError(
                    f"{file.name} changed while its n-gram table was mapped; start again, and save new weights "
                    "as new files"
                )


class _Watched:
    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name = os.dup(descriptor), name
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.mapped_as = self.version()

    def version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_mtime_ns, status.st_size


def _map(what: str, address: int | None, size: int, flags: int, descriptor: int = -1, offset: int = 0) -> int:
    if (start := _LIBC.mmap(address, size, mmap.PROT_READ, flags, descriptor, offset)) == -1:
        raise StartupError(
            f"cannot map {what}: {os.strerror(ctypes.get_errno())}; lift any `ulimit -v`, and keep the checkpoint on "
            "a file system that allows mmap"
        )
    return int(start)
