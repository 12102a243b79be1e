"""What --model-id names, in the spellings that users of transformers, llama.cpp and Ollama type."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import why_unreadable
from lockstep.proto.source.gguf.choice import is_gguf

_NAME = r"\w(?:[\w.-]*\w)?"
_HUB_ID = re.compile(rf"(?!.*(--|\.\.))(?:{_NAME}/)?{_NAME}", re.ASCII)
_ADDRESS = re.compile(
    r"(?P<host>(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://)?(?P<repository>[^/:]+(?:/[^/:]+)?)"
    r"(?::(?P<tag>[^:/][^:]*)"
    r"|/(?:(?:resolve|blob)/(?P<revision>[^/]+)/)?(?P<file>[^?]+\.gguf)(?:\?.*)?"
    r"|(?(host)(?:/tree/main)?/?))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class OnDisk:
    path: Path
    tag: str | None = None  # which of a folder's GGUF models


@dataclass(frozen=True)
class OnHub:
    repository: str
    tag: str | None  # a type, or a file's name
    revision: str | None


def parse_address(model_id: str) -> OnDisk | OnHub:
    path = Path(os.path.expanduser(model_id))
    if os.path.isdir(path) or os.path.isfile(path):
        return OnDisk(path)
    folder, _, tag = str(path).rpartition(":")
    if os.path.isdir(folder):
        return OnDisk(Path(folder), _unless_latest(tag))
    found = _ADDRESS.fullmatch(model_id)
    if not found or not _HUB_ID.fullmatch(found["repository"]):
        _refuse_missing_file(path)
        raise StartupError(f"{model_id} is neither a folder nor a hub id like org/name; check --model-id")
    if not found["tag"] and (len(path.parts) == 1 or os.path.isdir(path.parts[0])):
        _refuse_missing_file(path)
    if found["tag"] and "/" not in found["repository"]:
        raise StartupError(
            f"{model_id} is not a folder or a hub id like org/name:Q4_K_M; for a model of Ollama's own library, give "
            f"--model-id the file on the FROM line of `ollama show --modelfile {model_id}`"
        )
    file, revision = (each and unquote(each) for each in found.group("file", "revision"))
    return OnHub(found["repository"], file or _unless_latest(found["tag"]), revision)


def _unless_latest(tag: str | None) -> str | None:
    """Ollama writes that where no tag was given."""
    return None if tag == "latest" else tag or None


def _refuse_missing_file(path: Path) -> None:
    if is_gguf(path.name):
        try:
            path.stat()
        except OSError as error:
            raise StartupError(f"cannot read {path}: {why_unreadable(path, error)}") from None
