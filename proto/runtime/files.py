"""Text files as editors save them: UTF-8, -16 or -32, with or without a byte order mark, and any line ending."""

import json
import os
from pathlib import Path
from typing import Any

from lockstep.proto.runtime.errors import StartupError


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, with line endings as Python's own `open` gives them."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {why_unreadable(Path(path), error)}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not valid text at byte {error.start}; save it as UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object that the file holds."""
    if not isinstance(value := read_any_json(path), dict):
        raise StartupError(f"{path} does not hold a JSON object; mend it or download it again")
    return value


def read_any_json(path: str | os.PathLike[str]) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}); mend it or download it again") from None


def why_unreadable(path: Path, error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and path.is_symlink():
        return f"it links to {os.readlink(path)}, which is missing; copy or mount the link's target too"
    return f"{error.strerror}; check the path and its permissions"
