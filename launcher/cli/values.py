"""Parsers for the values of flags. Each raises ValueError with what it expected."""

import ipaddress
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

_FLOAT32_RANGE = (1.2e-38, 3.4e38)  # numbers reach the kernels in that type
_MAX_BYTES = 1 << 60
# In MiB, as nvidia-smi reports them.
_GPU_SIZES = {
    "L4": 23034,
    "L40S": 46068,
    "A100-40GB": 40960,
    "A100-80GB": 81920,
    "H100": 81559,
    "H200": 143771,
    "B200": 183359,
}
GPU_NAMES = ", ".join(_GPU_SIZES)


@dataclass(frozen=True)
class Kind:
    metavar: str
    parse: Callable[[str], Any]
    is_ambient: Callable[[str], bool] = lambda text: False  # of a variable that was set for some other purpose


def integer(least: int, most: int = 2**31 - 1, metavar: str = "N") -> Kind:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\s*\+?[0-9]{1,20}\s*", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return Kind(metavar, parse)


def number(expected: str = "a number", accepts: Callable[[float], bool] = math.isfinite, metavar: str = "X") -> Kind:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and accepts(value)):
            raise ValueError(expected)
        if value and not _FLOAT32_RANGE[0] <= abs(value) <= _FLOAT32_RANGE[1]:
            raise ValueError(f"{expected}, within the range of a 32-bit float")
        return value

    return Kind(metavar, parse)


def choice(*names: str, unlisted: tuple[str, ...] = ()) -> Kind:
    """`unlisted` names are read but never offered: a later check says more about them than this could."""

    def parse(text: str) -> str:
        if text.lower() not in names + unlisted:
            raise ValueError(f"one of {', '.join(names)}")
        return text.lower()

    return Kind("NAME", parse)


def text(metavar: str) -> Kind:
    return Kind(metavar, str)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1", "yes", "on")


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if found:
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if 0 < (size := int(float(found[1]) * unit)) <= _MAX_BYTES:
            return size
    raise ValueError("a size such as 2GiB, 80GB or 512MiB")


def _gpu_size(text: str) -> int:
    name = re.sub(r"[ _-]+", "-", text.strip().upper()).removeprefix("NVIDIA-")
    try:
        return _GPU_SIZES[name] << 20 if name in _GPU_SIZES else _size(text)
    except ValueError:
        raise ValueError(f"a size such as 80GiB, or one of {GPU_NAMES}") from None


def _key(text: str) -> str:
    if not text.strip():
        raise ValueError("a key that is not empty; to serve without one, leave it out")
    return text.strip()


def _model_name(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("a name that is not empty, in printable characters")
    return text


def _folder(text: str) -> str:
    if not text:
        raise ValueError("a folder")
    return text


def _is_machine_name(text: str) -> bool:
    """Shells, containers and batch schedulers set HOSTNAME to a machine's name, which asks for nothing."""
    try:
        ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        return text.lower() != "localhost"
    return False


def _image_host(text: str) -> str:
    found = re.fullmatch(r"(?:(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?", text.strip().lower())
    if not found or not 0 < int(found[1] or 1) <= 65535:
        raise ValueError("a host with no scheme or path, such as example.com, *.example.com or 10.0.0.5:9000")
    return found[0]


def _batch_sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted({integer(0, 65536).parse(size) for size in text.split(",")} - {0}))
    except ValueError:
        raise ValueError("batch sizes such as 1,2,4,8, or 0 for none") from None


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise ValueError("KEY=VALUE, such as rope_theta=1e6")
    try:
        return key.strip(), json.loads(value)
    except ValueError:
        if value.lstrip().startswith(("{", "[")):
            raise ValueError("KEY=VALUE with valid JSON after the equals sign") from None
        return key.strip(), {"True": True, "False": False, "None": None}.get(value, value)


BOOLEAN = Kind("BOOL", _boolean)
SWITCH = Kind("", _boolean)  # takes no value on the command line, and true or false from the environment
COUNT = integer(1)
# Kubernetes sets PROMETHEUS_PORT=tcp://... in every pod of a namespace that has a service of that name.
PORT = replace(integer(0, 65535, "PORT"), is_ambient=lambda text: text.startswith(("tcp://", "udp://")))
HOST = Kind("HOST", str, _is_machine_name)
IMAGE_HOST = Kind("HOST", _image_host)
KEY = Kind("KEY", _key)
MODEL_NAME = Kind("NAME", _model_name)
PATH = text("PATH")
FOLDER = Kind("DIR", _folder)
SIZE = Kind("SIZE", _size)
GPU_SIZE = Kind("GPU", _gpu_size)
SECONDS = number("seconds, above 0 and at most 1000000", lambda value: 0 < value <= 1e6, "SECONDS")
FRACTION = number("a fraction above 0 and at most 1", lambda value: 0 < value <= 1)
BATCH_SIZES = Kind("N,N", _batch_sizes)
ASSIGNMENT = Kind("KEY=VALUE", _assignment)
