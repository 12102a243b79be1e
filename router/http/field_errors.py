"""Says what is wrong with a body in the client's own terms: its fields, and none of our unions' branches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

_MOST_READ = 100
_MOST_SHOWN = 3
_SHOULD_BE = "Input should be "

Location = tuple[int | str, ...]


@dataclass
class _Problem:
    path: str  # in the client's JSON
    message: str
    location: Location  # pydantic's, which also names a branch of each union on the way
    branches: dict[Location, int | str]  # by the union's location


def describe(error: ValidationError, data: Any) -> str:
    found = error.errors(include_url=False, include_input=False, include_context=False)[:_MOST_READ]
    other_types = [each["loc"][:-1] for each in found if each["type"] == "literal_error" and "type" in each["loc"][-1:]]

    problems = [_locate(each, data) for each in found]

    def rank(problem: _Problem) -> tuple[bool, bool, int]:
        """Of a union's branches, the client meant the one whose `type` it gave, or else the one that got deepest."""
        of_other_type = any(problem.location[: len(each)] == each for each in other_types)
        is_outside = any(each.path.startswith(f"{problem.path}[") for each in problems)  # a string, for a list
        return is_outside, of_other_type, -problem.path.count(".") - problem.path.count("[")

    meant: dict[Location, int | str] = {}
    messages: dict[str, str] = {}
    for problem in sorted(problems, key=rank):
        earlier = messages.get(problem.path, "")
        if earlier.startswith(_SHOULD_BE) and problem.message.startswith(_SHOULD_BE):
            if (wanted := problem.message.removeprefix(_SHOULD_BE)) not in earlier:
                messages[problem.path] += f" or {wanted}"
        elif all(meant.get(union, branch) == branch for union, branch in problem.branches.items()):
            meant |= problem.branches
            messages.setdefault(problem.path, problem.message)
    return "; ".join(_sentence(*each) for each in list(messages.items())[:_MOST_SHOWN])


def _locate(found: Any, data: Any) -> _Problem:
    path, location, branches = "", found["loc"], {}
    message = found["msg"].removeprefix("Value error, ")[:300]
    for index, part in enumerate(location):
        if isinstance(data, list) and isinstance(part, int):
            path, data = f"{path}[{part}]", data[part]
        elif isinstance(data, dict) and part in data:
            path, data = f"{path}.{part[:60]}", data[part]
        elif found["type"] == "missing" and index == len(location) - 1:
            path, message = f"{path}.{part}", "Input is required"
        else:
            branches[location[:index]] = part
    return _Problem(path, f"{_SHOULD_BE}an object" if found["type"] == "model_type" else message, location, branches)


def _sentence(path: str, message: str) -> str:
    if not path:
        return message
    return f"`{path.lstrip('.')}`" + (message.removeprefix("Input") if message.startswith("Input ") else f": {message}")


def own_names(body: BaseModel, candidates: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each key, the first of its candidates that the body sets, or else the first that it could have set."""
    values = dict(vars(body))
    for name in ("root", "sampling_params"):  # these wrap a body's fields
        values |= vars(values[name]) if name in values else {}
    known = {key: [name for name in names if name in values] for key, names in candidates.items()}
    return {key: min(names, key=lambda name: values[name] is None) for key, names in known.items() if names}
