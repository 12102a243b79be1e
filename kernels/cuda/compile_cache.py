"""Triton's cache of compiled kernels, made movable.

Triton renames each file into place, so launches may fill one cache at the same time. But it lists a kernel's files by
absolute path, and so compiles everything again once the folder is copied into an image or mounted elsewhere.
"""

import json
from pathlib import Path

from triton.runtime.cache import FileCacheManager


class MovableCache(FileCacheManager):
    def get_group(self, filename: str) -> dict[str, str] | None:
        folder = Path(self.cache_dir)
        try:
            names = json.loads((folder / f"__grp__{filename}").read_text())["child_paths"]
        except (OSError, ValueError, KeyError):
            return None
        paths = {name: folder / name for name in names}
        return {name: str(path) for name, path in paths.items()} if all(map(Path.exists, paths.values())) else None
