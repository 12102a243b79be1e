"""The cgroups whose limits bind a process, in version 2 or 1."""

from collections.abc import Iterator
from pathlib import Path


def folders(controller: str, root: Path, pid: int | str = "self") -> Iterator[Path]:
    """A parent's limit binds too. And a container may see only its own group, at the top, under the host's name."""
    for line in read(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def read(path: Path) -> str:
    """A file of /proc or /sys. Empty if this kernel lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
