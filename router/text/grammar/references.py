"""Follows a JSON schema's references to its own parts."""

from typing import Any
from urllib.parse import unquote


def resolve(reference: object, root: Any) -> Any:
    """What a `$ref` such as `#/$defs/City` points at, or None if it is of another kind or points at nothing."""
    if not isinstance(reference, str):
        return None
    document, *steps = unquote(reference).split("/")
    target = root if document == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
