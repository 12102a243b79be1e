"""Where a model is read from. Only this package knows a format, and the names of its files."""

import os
from pathlib import Path

from lockstep.proto.source.folder import ModelFolder
from lockstep.proto.source.gguf.choice import is_gguf
from lockstep.proto.source.gguf.model import GgufModel
from lockstep.proto.source.interface import ModelSource


def open_source(path: str | os.PathLike[str]) -> ModelSource:
    """It reads nothing yet. A GGUF needs no suffix: Ollama names each by its hash."""
    is_file = os.path.isfile(path) or (is_gguf(os.fspath(path)) and not os.path.isdir(path))
    return GgufModel(Path(path)) if is_file else ModelFolder(Path(path))
