"""Folders of packages that hold less than is installed."""

from importlib import metadata

from packaging.requirements import Requirement


def link_packages(folder, requirements):
    """Link these and what they require into `folder`, and nothing else."""
    wanted = list(map(Requirement, requirements))
    seen = set()
    while wanted:
        if (requirement := wanted.pop()) in seen:
            continue
        seen.add(requirement)
        found = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(found.locate_file(name))
        for further in map(Requirement, found.requires or ()):
            if not further.marker or any(
                further.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)
            ):
                wanted.append(further)
