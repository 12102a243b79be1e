"""A model in the Hugging Face cache. Reads the cache's documented layout, since importing the hub client is slow."""

import enum
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.settings import ModelSettings

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_PIPELINE_TAG = "pipeline_tag"  # our own note beside the hub's folders, so that a cached launch reports the same tag


class Need(enum.Enum):
    """How much of a model. Each includes the ones before it."""

    CONFIG = enum.auto()
    TOKENIZER = enum.auto()
    WEIGHTS = enum.auto()


def weight_files(model: str, names: Collection[str], get_index: Callable[[], Path]) -> list[str]:
    """Which of a model's files are its weights, as the shards will choose them. Some models hold two sets."""
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    if INDEX in names:
        homes = read_json(get_index()).get("weight_map")
        listed = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
        if missing := [name for name in listed if name not in names or "/" in name]:
            raise StartupError(f"{model} lacks {missing[0]}, which its {INDEX} names; download the model again")
        if not listed:
            raise StartupError(f"the {INDEX} of {model} has no weight_map; download the model again")
        return listed
    if found := sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name)):
        return found
    if any(name.endswith((".bin", ".pth", ".pt")) for name in names):
        raise StartupError(
            f"{model} has only pickled weights (.bin), which can run code and are never loaded; "
            "convert them to safetensors, or choose a --revision that has those"
        )
    raise StartupError(f"{model} has no .safetensors weights; choose a model that is published in that format")


@dataclass(frozen=True)
class Repository:
    cache: Path
    model_id: str
    revision: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!.*\.\.)[^\s/-][^\s]*", self.revision):
            raise StartupError(f"--revision {self.revision!r} is not a branch, tag or commit; check it")

    def __str__(self) -> str:
        return self.model_id if self.revision == "main" else f"{self.model_id} at {self.revision}"

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.model_id.replace('/', '--')}"

    def snapshot(self, sha: str) -> Path:
        return self.folder / "snapshots" / sha

    def find(self, need: Need) -> ModelSettings | None:
        """The cached revision, if all that is needed of it is there."""
        sha = self.revision if _is_commit(self.revision) else _read(self.folder / "refs" / self.revision)
        if not _is_commit(sha):
            return None
        snapshot = self.snapshot(sha)
        try:
            names = {path.name for path in snapshot.iterdir() if path.exists()}
            if need is Need.WEIGHTS and not {_SINGLE_FILE, INDEX} & names and any("-of-" in name for name in names):
                return None  # some parts of a set, with no index to say how many there are
            if need is Need.WEIGHTS:
                weight_files(self.model_id, names, lambda: snapshot / INDEX)
        except (OSError, StartupError):
            return None
        if not names.issuperset([CONFIG] if need is Need.CONFIG else [CONFIG, TOKENIZER]):
            return None
        return self.model(sha, _read(self.folder / _PIPELINE_TAG) or None)

    def model(self, sha: str, pipeline_tag: str | None) -> ModelSettings:
        return ModelSettings(model_id=self.model_id, path=str(self.snapshot(sha)), sha=sha, pipeline_tag=pipeline_tag)

    def record(self, sha: str, pipeline_tag: str | None) -> None:
        """Points the revision at a commit. This comes last, so that an update cut short leaves the old one usable."""
        _write(self.folder / _PIPELINE_TAG, pipeline_tag or "")
        if self.revision != sha:
            _write(self.folder / "refs" / self.revision, sha)


def _is_commit(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", text))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _write(path: Path, text: str) -> None:
    if _read(path) != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(6).hex()}")
        draft.write_text(text)
        draft.replace(path)
