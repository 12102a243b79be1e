"""Which Lockstep this is. `setup.py` runs this file too, so it imports nothing of ours."""

import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

VERSION = "0.2.0"
STAMP = Path(__file__).resolve().with_name("commit.txt")  # written by the build, for installs that have no checkout


@cache
def commit() -> str | None:
    """It ends in `-dirty` for a checkout with uncommitted changes. None for a build from sources without git."""
    root = STAMP.parents[1]
    if (root / ".git").exists():
        describe = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
    return (STAMP.read_text().strip() or None) if STAMP.exists() else None


def release() -> str:
    return f"{VERSION} (commit {commit() or 'unknown'})"
