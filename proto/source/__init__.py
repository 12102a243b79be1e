"""Where a model is read from. Only this package knows a format, and the names of its files."""

import os
from pathlib import Path

from lockstep.proto.source.folder import ModelFolder
from lockstep.proto.source.interface import ModelSource


def open_source(path: str | os.PathLike[str]) -> ModelSource:
    """It reads nothing yet."""
    return ModelFolder(Path(path))
