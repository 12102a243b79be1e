"""A model in the Hugging Face cache. Reads its documented layout, since importing the hub's client would slow a launch.

The cache cannot say whether a file is absent from the model or was never fetched. So a download leaves the hub's
listing of the commit in a folder of our own, beside the hub's.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.launcher.hub.contents import Need, gguf_parts, held_files, needed_files
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json, read_text
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source.gguf.choice import USUAL_TAGS


@dataclass(frozen=True)
class Repository:
    cache: Path
    model_id: str
    revision: str
    tag: str | None = None  # which of its GGUF models

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!.*\.\.)[^\s/-][^\s]*", self.revision):
            raise StartupError(f"--revision {self.revision!r} is not a branch, tag or commit; check it")

    def __str__(self) -> str:
        name = f"{self.model_id}:{self.tag}" if self.tag else self.model_id
        return name if self.revision == "main" else f"{name} at {self.revision}"

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.model_id.replace('/', '--')}"

    def cached_commit(self) -> str | None:
        sha = self.revision
        with contextlib.suppress(StartupError):
            sha = read_text(self.folder / "refs" / self.revision).strip()
        return sha if re.fullmatch(r"[0-9a-f]{40}", sha) else None

    def listing_path(self, sha: str) -> Path:
        return self.folder / "lockstep" / f"{sha}.json"

    def listing(self, sha: str) -> dict[str, Any]:
        """The commit's `files` and `pipeline_tag`; empty if only other programs have fetched it."""
        try:
            return read_json(self.listing_path(sha))
        except StartupError:
            return {}

    def gguf_parts(self, names: list[str], need: Need) -> list[str]:
        return gguf_parts(self.model_id, names, need, self.tag, USUAL_TAGS)

    def snapshot(self, sha: str) -> Path:
        return self.folder / "snapshots" / sha

    def model(self, sha: str, parts: list[str]) -> ModelSettings:
        path, tag = self.snapshot(sha).joinpath(*parts[:1]), self.listing(sha).get("pipeline_tag")
        return ModelSettings(model_id=self.model_id, path=str(path), sha=sha, pipeline_tag=tag)

    def find(self, need: Need) -> ModelSettings | None:
        """The cached revision, unless something that is needed of it is known to be missing."""
        if not (sha := self.cached_commit()):
            return None
        snapshot = self.snapshot(sha)
        try:
            # Mistral's `consolidated` files hold the weights again, under names that only its own code reads.
            names = self.listing(sha).get("files") or [
                name for name in held_files(snapshot) if "consolidated" not in name
            ]
            parts = self.gguf_parts(names, need)
            needed = parts or needed_files(self.model_id, names, need, snapshot.joinpath)
            return self.model(sha, parts) if all((snapshot / name).exists() for name in needed) else None
        except (OSError, StartupError):
            return None
