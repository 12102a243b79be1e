"""Where a model is read from. Only this package knows a format, and the names of its files."""

import os
from pathlib import Path

from lockstep.proto.source.folder import ModelFolder
from lockstep.proto.source.gguf.choice import choose, is_gguf
from lockstep.proto.source.gguf.model import GgufModel
from lockstep.proto.source.interface import ModelSource
from lockstep.proto.source.names import is_weights, list_folder


def open_source(path: str | os.PathLike[str]) -> ModelSource:
    """It reads only names. A GGUF needs no suffix: Ollama names each by its hash."""
    if not os.path.isdir(path := Path(path)):
        return GgufModel(path) if os.path.isfile(path) or is_gguf(path.name) else ModelFolder(path)
    names = list_folder(path)
    if any(map(is_gguf, names)) and not any(map(is_weights, names)):
        return GgufModel(path / choose(str(path), names, None)[0])
    return ModelFolder(path)
