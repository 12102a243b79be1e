"""A folder of safetensors files, read a few rows at a time.

Rows are read with `pread`, never mapped: mapped pages would count against the process beside their packed copy, and a
file that changed under a mapping would kill it without a word.
"""

import hashlib
import json
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json

INDEX = "model.safetensors.index.json"
WIDE_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = WIDE_DTYPES | {"F8_E4M3": torch.float8_e4m3fn}
SAMPLE_BYTES = 256


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies."""

    name: str
    dtype_name: str
    shape: tuple[int, ...]
    file: BinaryIO
    offset: int
    num_bytes: int

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in DTYPES:
            raise StartupError(
                f"the tensor {self.name} is stored as {self.dtype_name}, which is not supported; "
                "choose a float32, float16, bfloat16 or fp8 (e4m3) checkpoint"
            )
        return DTYPES[self.dtype_name]

    def read_rows(self, first: int, out: Tensor) -> Tensor:
        """Fill `out`, a contiguous tensor of the stored type, with the rows from `first` on."""
        offset = self.offset + first * math.prod(self.shape[1:]) * self.dtype.itemsize
        rest = out.view(-1).view(torch.uint8).numpy().data
        while rest:
            try:
                count = os.preadv(self.file.fileno(), [rest], offset)
            except OSError as error:
                raise StartupError(f"cannot read {self.file.name}: {error.strerror}; check its disk") from None
            if count == 0:
                raise StartupError(f"{self.file.name} shrank while it was being read; start again once it is whole")
            rest, offset = rest[count:], offset + count
        return out

    def read_floats(self) -> Tensor:
        """The whole of a small tensor, as float32."""
        return self.read_rows(0, torch.empty(self.shape, dtype=self.dtype)).float()


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Stored] = {}
        with ExitStack() as files:
            for path in _weight_files(folder):
                self.tensors |= _read_header(path, files)
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.tensors:
            raise StartupError(
                f"the checkpoint in {self.folder} has no tensor {name}; "
                "check that its config.json and any --config-override belong to these weights"
            )
        stored = self.tensors[name]
        if stored.shape != shape:
            raise StartupError(
                f"the tensor {name} is shaped {list(stored.shape)}, but the config calls for {list(shape)}; "
                "check that config.json and any --config-override belong to these weights"
            )
        return stored

    def digest(self) -> str:
        """Tells checkpoints apart by each tensor's shape and a sample of its bytes, however they are split in files."""
        digest = hashlib.sha256()
        for name, stored in sorted(self.tensors.items()):
            digest.update(f"{name} {stored.dtype_name} {stored.shape}".encode())
            count = min(SAMPLE_BYTES, stored.num_bytes)
            for start in (0, (stored.num_bytes - count) // 2, stored.num_bytes - count):
                digest.update(os.pread(stored.file.fileno(), count, stored.offset + start))
        return digest.hexdigest()[:16]


def stored_dtype(folder: Path) -> torch.dtype:
    """The type of the weights, for a config that names none. A plan made without them assumes the commonest."""
    if not any(folder.glob("*.safetensors")):
        return torch.bfloat16
    with Checkpoint(folder) as checkpoint:
        wide = [stored for stored in checkpoint.tensors.values() if stored.dtype_name in WIDE_DTYPES]
    return max(wide, key=lambda stored: stored.num_bytes).dtype if wide else torch.bfloat16


def _weight_files(folder: Path) -> list[Path]:
    """As transformers chooses them. Some repositories hold the same weights twice, under other names."""
    if os.path.lexists(folder / "model.safetensors"):
        return [folder / "model.safetensors"]
    if os.path.lexists(folder / INDEX):
        homes = read_json(folder / INDEX).get("weight_map")
        names = list(homes.values()) if isinstance(homes, dict) else []
        if not names or not all(
            isinstance(name, str) and "\0" not in name and Path(name).name == name for name in names
        ):
            raise StartupError(f"the weight_map of {folder / INDEX} must name files beside it; download it again")
        return [folder / name for name in sorted(set(names))]
    if paths := sorted(folder.glob("[!.]*.safetensors")):
        return paths
    if any(folder.glob("*.bin")) or any(folder.glob("*.pth")):
        raise StartupError(f"{folder} has only pickled weights, which are never loaded; convert them to safetensors")
    raise StartupError(f"{folder} has no .safetensors file; download the model's weights into it")


def _read_header(path: Path, files: ExitStack) -> dict[str, Stored]:
    try:
        file = files.enter_context(path.open("rb"))
        start = file.read(8)
        if start == b"version ":
            raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        # The library checks the header, and that the tensors tile the file. It does not tell their offsets.
        with safe_open(path, framework="numpy"):
            header_bytes = int.from_bytes(start, "little")
            header = json.loads(file.read(header_bytes))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror or error}; check it or download it again") from None
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({error}); delete it and download it again") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        tensors[name] = Stored(
            name, entry["dtype"], tuple(entry["shape"]), file, 8 + header_bytes + first, last - first
        )
    return tensors
