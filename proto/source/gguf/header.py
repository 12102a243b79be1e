"""A GGUF's header: its metadata, and where its tensors are. Nothing that it claims is believed before it is checked.

The `gguf` package's reader would not do. It makes arrays of every string: 4 s and 320 MiB for Granite's 100,000 tokens,
where this takes 0.02 s and 10 MiB. It also follows any count that it is given, past the end of the file.
"""

import itertools
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.gguf.block_types import BY_NUMBER

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 100_000_000  # as for safetensors. The largest vocabularies take a sixth of it
MAX_ENTRIES = 1 << 17  # of keys, and of tensors
MAX_ARRAY_LENGTH = 1 << 22
MAX_FIELD_LENGTH = 4096
_MAX_DIMENSIONS = 4
_READ_BYTES = 1 << 20
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_CONVERT_AGAIN = "convert the model again with a current llama.cpp"
# What is found under a GGUF's name, by how it starts.
_OTHER_CONTENTS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the model; run `git lfs pull` in its folder",
    (b"<",): "is a web page, not the model; download it from its /resolve/ address, not from /blob/",
    (b"lmgg", b"fmgg", b"tjgg", b"algg"): f"is in GGML format, which came before GGUF; {_CONVERT_AGAIN}",
}


@dataclass(frozen=True)
class TensorEntry:
    name: str
    dtype_name: str  # a key of BLOCK_TYPES
    shape: tuple[int, ...]  # in weights, the outermost first, as torch has it
    part: int  # which of a split model's files holds it
    offset: int  # in that file
    num_bytes: int


@dataclass(frozen=True)
class Array:
    """A vocabulary has several of these. They stay as bytes, since most processes never look at them."""

    kind: int
    length: int
    data: bytes

    def items(self) -> list[Any]:
        if self.kind != _STRING:
            return np.frombuffer(self.data, f"<{_SCALARS[self.kind]}").tolist()
        data, unpack, end, texts = self.data, _LENGTH.unpack_from, 0, []
        for _ in range(self.length):
            start = end + 8
            end = start + unpack(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class Header:
    where: str  # for messages
    values: Mapping[str, Any]  # every scalar and string, and as lists the arrays of at most MAX_FIELD_LENGTH
    arrays: Mapping[str, Array]
    tensors: Mapping[str, TensorEntry]  # by llama.cpp's names
    num_bytes: int  # of the header itself

    @property
    def architecture(self) -> str:
        return self.fields().text("general.architecture")

    def fields(self, prefix: str = "") -> Fields:
        """The keys that start with a prefix such as "llama.", without it."""
        found = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Fields(found, prefix, self.where)

    def array(self, key: str, kind: type) -> list[Any]:
        """One of any length, of `str`, `int`, `float` or `bool`. It is empty if the key is absent."""
        items = self.arrays[key].items() if key in self.arrays else self.fields().items(key, kind)
        if items and type(items[0]) is not kind:
            raise StartupError(f"{key} in {self.where} must be a list of {kind.__name__} values; {_CONVERT_AGAIN}")
        return items


class Stream(Protocol):
    def read(self, count: int, /) -> bytes: ...


def parse_header(stream: Stream, file_bytes: int, where: str, part: int = 0) -> Header:
    """Reads from the start of one file, and little further than its header."""
    reader = _Reader(stream, file_bytes, where)
    reader.check_format()
    num_tensors, num_keys = reader.count("tensors", MAX_ENTRIES), reader.count("keys", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        if (key := reader.text()) in metadata:
            raise reader.damaged(f"it has the key {key[:80]!r} twice")
        metadata[key] = reader.value(key)
    table = [reader.tensor() for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged("its general.alignment is not a power of two")
    start = -(-reader.position // alignment) * alignment
    tensors = [TensorEntry(name, kind, shape, part, start + offset, size) for name, kind, shape, offset, size in table]
    reader.check_tensors(tensors)
    arrays = {key: value for key, value in metadata.items() if isinstance(value, Array)}
    values = {key: value for key, value in metadata.items() if key not in arrays}
    values |= {key: array.items() for key, array in arrays.items() if array.length <= MAX_FIELD_LENGTH}
    return Header(where, values, arrays, {each.name: each for each in tensors}, reader.position)


class _Reader:
    def __init__(self, stream: Stream, file_bytes: int, where: str) -> None:
        self.position = 0
        self._stream, self._file_bytes, self._where = stream, file_bytes, where
        self._data = bytearray()

    def damaged(self, why: str) -> StartupError:
        return StartupError(f"{self._where} is truncated or damaged ({why}); delete it and download it again")

    def check_format(self) -> None:
        self._reach(min(self._file_bytes, 64))
        if not self._data.startswith(MAGIC[: self._file_bytes]):
            known = (words for starts, words in _OTHER_CONTENTS.items() if self._data.lstrip().startswith(starts))
            usual = f"is not a GGUF file (it starts with {bytes(self._data[:16])!r}); download it again, or give a "
            raise StartupError(f"{self._where} {next(known, usual + 'GGUF file or the folder of a model')}")
        self._take(len(MAGIC))
        version = self._scalar("I")
        if version and not version & 0xFFFF:
            raise StartupError(f"{self._where} is big-endian, for IBM Z; download the usual, little-endian file")
        if version not in (2, 3):
            remedy = _CONVERT_AGAIN if version == 1 else "download it again, or upgrade Lockstep"
            raise StartupError(f"{self._where} has GGUF version {version}, and only 2 and 3 are supported; {remedy}")

    def count(self, what: str, most: int) -> int:
        if (count := self._scalar("Q")) > min(most, self._file_bytes):
            raise self.damaged(f"its header claims {count:,} {what}")
        return count

    def text(self) -> str:
        return self._take(self._scalar("Q")).decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self._scalar("I")
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            return self._array(key)
        value = self._scalar(self._format(kind, key))
        # The shortest decimal that gives this float32 is what the config had: 1e-05, not 9.99999974e-06.
        return float(str(np.float32(value))) if _SCALARS[kind] == "f" else value

    def tensor(self) -> tuple[str, str, tuple[int, ...], int, int]:
        name, rank = self.text(), self._scalar("I")
        if not 1 <= rank <= _MAX_DIMENSIONS:
            raise self.damaged(f"the tensor {name[:80]!r} has {rank} dimensions")
        shape = tuple(self._scalar("Q") for _ in range(rank))[::-1]
        number, offset = self._scalar("I"), self._scalar("Q")
        if not (kind := BY_NUMBER.get(number)):
            raise StartupError(
                f"{self._where} stores the tensor {name[:80]!r} as type {number}, which is not supported: it is from a "
                "fork of llama.cpp, or was withdrawn; choose a file of another type, such as Q4_K_M or Q8_0"
            )
        if shape[-1] % kind.num_weights or not all(shape):
            raise self.damaged(f"the tensor {name[:80]!r} is shaped {list(shape)}, not in whole {kind.name} blocks")
        return name, kind.name, shape, offset, kind.row_bytes(math.prod(shape))

    def check_tensors(self, tensors: list[TensorEntry]) -> None:
        """They may not share bytes, or a small file could ask for any amount of memory."""
        if len({each.name for each in tensors}) < len(tensors):
            raise self.damaged("two of its tensors have one name")
        if (end := max((each.offset + each.num_bytes for each in tensors), default=0)) > self._file_bytes:
            raise self.damaged(f"it has {self._file_bytes:,} bytes, and its tensors need {end:,}")
        for first, second in itertools.pairwise(sorted(tensors, key=lambda each: each.offset)):
            if first.offset + first.num_bytes > second.offset:
                raise self.damaged(f"the tensors {first.name[:80]!r} and {second.name[:80]!r} overlap")

    def _array(self, key: str) -> Array:
        kind, length = self._scalar("I"), self.count(f"items in {key[:80]!r}", MAX_ARRAY_LENGTH)
        size = self._strings_bytes(length) if kind == _STRING else length * struct.calcsize(self._format(kind, key))
        return Array(kind, length, self._take(size))

    def _strings_bytes(self, length: int) -> int:
        """Every launch's processes walk hundreds of thousands of strings here, so the loop checks nothing itself."""
        data, unpack, end = self._data, _LENGTH.unpack_from, self.position
        for _ in range(length):
            try:
                end += 8 + unpack(data, end)[0]
            except (struct.error, OverflowError):
                self._reach(end + 8)
                end += 8 + unpack(data, end)[0]
        return end - self.position

    def _format(self, kind: int, key: str) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"the key {key[:80]!r} has values of type {kind}")
        return _SCALARS[kind]

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, count: int) -> bytes:
        self._reach(end := self.position + count)
        taken, self.position = bytes(memoryview(self._data)[self.position : end]), end
        return taken

    def _reach(self, end: int) -> None:
        if end > self._file_bytes:
            raise self.damaged(f"it has {self._file_bytes:,} bytes, and its header needs at least {end:,}")
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims at least {end:,} bytes, and may have {MAX_HEADER_BYTES:,}")
        while len(self._data) < end:
            if not (piece := self._stream.read(_READ_BYTES)):
                raise self.damaged(f"it ends after {len(self._data):,} bytes")
            self._data += piece
