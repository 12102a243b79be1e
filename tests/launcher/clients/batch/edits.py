"""Every way to change one member of a JSON value."""

import copy
import math


def edits(entry, rng):
    """Yields the path of each member, as `VOLATILE` spells it, and a copy with that member edited, added or removed."""
    for path, value in _members(entry, ()):
        changes = [(path, _REMOVED), (path, _near(value, rng)), (path, _of_another_type(value, rng))] if path else []
        if isinstance(value, dict):
            name = rng.choice([name for name in ("text", "content", "reasoning", "note") if name not in value])
            changes.append(((*path, name), rng.choice(["forged", None, 0])))
        elif isinstance(value, list):
            changes.append(((*path, len(value)), value[-1] if value else 0))
        for place, new in changes:
            yield ".".join("*" if isinstance(step, int) else step for step in place), _with(entry, place, new)


_REMOVED = object()


def _members(value, path):
    yield path, value
    for step, inner in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        yield from _members(inner, (*path, step))


def _near(value, rng):
    match value:
        case bool():
            return not value
        case int():
            return value + rng.choice([-1, 1])
        case float():
            return math.nextafter(value, rng.choice([-math.inf, math.inf]))
        case str():
            return value + rng.choice("a0 ")
    return "forged"


def _of_another_type(value, rng):
    if type(value) in (int, bool) and value in (0, 1):
        return int(value) if isinstance(value, bool) else bool(value)  # which Python calls equal
    if isinstance(value, dict) and len(value) == 1:  # to empty it is to remove its member, which has its own path
        return rng.choice([None, [], ""])
    return rng.choice([other for other in (None, [], {}, "") if other != value])


def _with(entry, path, new):
    holder = entry = copy.deepcopy(entry)
    for step in path[:-1]:
        holder = holder[step]
    if new is _REMOVED:
        del holder[path[-1]]
    elif isinstance(holder, list):
        holder[path[-1] : path[-1] + 1] = [new]
    else:
        holder[path[-1]] = new
    return entry
