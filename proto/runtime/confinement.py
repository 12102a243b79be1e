"""What a client may have the server read: only what lies inside --update-dir."""

import os
from collections.abc import Collection
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError


def confined_files(folder: Path, suffixes: Collection[str], root: str | None) -> list[Path]:
    """The folder's files with these suffixes. Raises StartupError unless it and they resolve inside `root`."""

    def check(path: Path) -> None:
        if not root or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
            raise StartupError(f"{path} leads outside --update-dir; put the files themselves in a folder inside it")

    check(folder)
    try:
        paths = [path for path in folder.iterdir() if path.suffix.lower() in suffixes]
    except OSError as error:
        raise StartupError(f"cannot read the folder {folder}: {error.strerror}; check the path") from None
    for path in paths:
        check(path)
        if not path.is_file():
            raise StartupError(f"{path} is not a file; save the weights again")
    return paths
