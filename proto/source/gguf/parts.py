"""A model's files on disk, and their headers as one. `llama-gguf-split` keeps the metadata in the first."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import why_unreadable
from lockstep.proto.source.gguf.choice import part_names
from lockstep.proto.source.gguf.header import Header, parse_header
from lockstep.proto.source.interface import TensorLocation

# What is a GGUF but no model, by its general.type or its architecture.
_NOT_MODELS = {
    "adapter": "is a LoRA adapter, not a model; serve its base model, with the PEFT original in --lora-adapters",
    "imatrix": "is an importance matrix, not a model; give the model that was quantized with it",
    **dict.fromkeys(("mmproj", "clip"), "is a vision tower (mmproj), not a model; give the file that it came with"),
}


def part_paths(path: Path) -> list[Path]:
    paths = list(map(path.with_name, part_names(path.name)))
    if missing := next((each for each in paths if each != path and not os.path.lexists(each)), None):
        raise StartupError(f"{path} is one of {len(paths)} parts, and {missing.name} is not beside it; download it too")
    return paths


def read_header(path: Path) -> Header:
    with ExitStack() as files:
        return open_model(path, files)[0]


def open_model(path: Path, files: ExitStack) -> tuple[Header, list[TensorLocation]]:
    """The tensors are as llama.cpp names and stores them. `files` gets the open files."""
    opened, headers = [], []
    for part, each in enumerate(part_paths(path)):
        try:
            opened.append(files.enter_context(each.open("rb")))
            headers.append(_parse_once(_Version(opened[-1]), part))
        except OSError as error:
            raise StartupError(f"cannot read {each}: {why_unreadable(each, error)}") from None
    _check_is_model(header := _joined(headers))
    return header, [
        TensorLocation(each.name, each.dtype_name, each.shape, opened[each.part], each.offset, each.num_bytes)
        for each in header.tensors.values()
    ]


class _Version:
    """An open file, which equals another opening of it if it has not changed."""

    def __init__(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        self.file, self.num_bytes = file, status.st_size
        self._key = (file.name, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Version) and self._key == other._key


@lru_cache(maxsize=64)
def _parse_once(version: _Version, part: int) -> Header:
    """A launch asks for the config dozens of times."""
    return parse_header(version.file, version.num_bytes, version.file.name, part)


def _check_is_model(header: Header) -> None:
    for kind in (header.fields().text("general.type", ""), header.fields().text("general.architecture", "")):
        if kind in _NOT_MODELS:
            raise StartupError(f"{header.where} {_NOT_MODELS[kind]}")
    if not header.tensors:
        raise StartupError(f"{header.where} has no tensors, so it is at most a vocabulary; give a whole model")


def _joined(headers: list[Header]) -> Header:
    for index, header in enumerate(headers):
        split = header.fields("split.")
        number, count = split.integer("no", 0, minimum=0), split.integer("count", 1, minimum=0) or 1
        if (number, count) != (index, len(headers)):
            raise StartupError(
                f"{header.where} is part {number + 1} of {count}, but its name does not say so; "
                f"give the parts their own names, such as model-{number + 1:05}-of-{count:05}.gguf"
            )
    first, tensors = headers[0], {name: each for header in headers for name, each in header.tensors.items()}
    stated = first.fields().integer("split.tensors.count", len(tensors), minimum=0) if headers[1:] else len(tensors)
    if not stated == len(tensors) == sum(len(header.tensors) for header in headers):
        raise StartupError(f"the parts of {first.where} are not from one model; delete them and download them again")
    return replace(first, tensors=tensors)
