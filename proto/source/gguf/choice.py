"""Which GGUF of a folder or a repository is meant, judged from the names: on disk, in the cache or on the hub."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from lockstep.proto.runtime.errors import StartupError

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # what llama.cpp takes from a repository, where no tag is given
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_TYPE = r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|(?:BF|FP?)(?:16|32)|[MN][XV]FP4\w*)(?![a-z0-9])"
# What is published beside a model: a vision tower, a drafting head, or the statistics that it was quantized by.
_COMPANION = re.compile(rf".*mmproj|(mtp|dflash|dspark|eagle3)-|(?!.*{_TYPE}).*imatrix", re.IGNORECASE)
_MAX_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Of all the parts, from any one."""
    if not (part := _NUMBERED.fullmatch(name)) or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    return [f"{part['stem']}-{i + 1:05}-of-{part['count']}{part['suffix']}" for i in range(int(part["count"]))]


def choose(model: str, names: Collection[str], tag: str | None, usual: Collection[str] = ()) -> list[str]:
    """The parts of one model. `tag` is a type, or a file's name. Without one, the first of `usual` that fits serves."""
    models = _models(names)
    if tag:
        found = _named(names, tag) or _tagged(models, tag)
    else:
        found = next(filter(None, (_tagged(models, each) for each in usual)), models)
    if len(found) != 1:
        raise _no_choice(model, tag, found, models)
    parts = part_names(found[0])
    if missing := next((name for name in parts if name not in names), None):
        raise StartupError(f"{model} lacks {missing}, one of the model's {len(parts)} parts; download them all")
    return parts


def _stem(name: str) -> str:
    return part["stem"] if (part := _NUMBERED.fullmatch(name)) else name[: -len(".gguf")]


def _models(names: Collection[str]) -> list[str]:
    """One name for each. Some are published both whole and in parts, and the whole one's name sorts last."""
    files = (name for name in sorted(names) if is_gguf(name) and not re.search(r"(^|/)\.", name))
    return list({_stem(name): name for name in files if not _COMPANION.match(PurePosixPath(name).name)}.values())


def _named(names: Collection[str], tag: str) -> list[str]:
    if not is_gguf(tag):
        return []
    return [tag] if tag in names else [name for name in names if f"/{name.lower()}".endswith(f"/{tag.lower()}")]


def _tagged(models: list[str], tag: str) -> list[str]:
    """F16 is not BF16, nor Q6_K Q6_K_L. Of several that fit, a plain Q4_K_M wins over UD-Q4_K_M and Q4_K_M-imat."""
    word = re.sub(r"^fp?(?=16$|32$)", "fp?", re.escape(tag.lower()))
    for pattern in (rf"(^|[./_]|(?<!\bud)-){word}$", rf"(^|[-./_]){word}($|[-./])"):
        if found := [name for name in models if re.search(pattern, _stem(name).lower())]:
            return found
    return []


def _label(name: str, models: list[str]) -> str:
    """The shortest tag that chooses it."""
    types = re.findall(_TYPE, _stem(name), re.IGNORECASE)
    return types[-1].upper() if types and _tagged(models, types[-1]) == [name] else part_names(name)[0]


def _no_choice(model: str, tag: str | None, found: list[str], models: list[str]) -> StartupError:
    if not models:
        return StartupError(f"{model} has no model in GGUF format; {'leave out :' + tag if tag else 'check the name'}")
    choices = found or models
    labels = [_label(name, models) for name in choices[:_MAX_LISTED]]
    listed = ", ".join(labels) + (", ..." if choices[_MAX_LISTED:] else "")
    problem = f"has {len(found)} GGUF models" if found else "has no GGUF model"
    tagged = f" named {tag}" if tag else ""
    return StartupError(f"{model} {problem}{tagged}; choose one of {listed}, as in {model}:{labels[0]}")
