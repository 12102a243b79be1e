"""All that decides an answer's bits, besides its request. The fingerprint is its hash."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

Parts = Mapping[str, str]  # as sent and stored, where another release may have other names


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Equal at any shard count. A part that does not apply is empty, and a large one is a digest."""

    # The shards know these.
    weights: str = ""
    adapter: str = ""
    config: str = ""  # with the overrides, the dtype and the quantization
    pooling: str = ""  # of a model that embeds or classifies: its `Task`, with the prompts
    tower: str = ""  # of a model that reads images: its config, with the processor's settings
    dtype: str = ""
    quantization: str = ""
    arithmetic: str = ""
    kv_cache_dtype: str = ""
    backend: str = ""
    kernel_revision: str = ""
    # The router knows these.
    tokenizer: str = ""
    chat_template: str = ""
    eos_token_ids: str = ""
    tool_call_format: str = ""
    sampling_defaults: str = ""
    watermark: str = ""
    libraries: str = ""
    router_revision: str = ""

    def __or__(self, other: "Identity") -> Self:
        return replace(self, **other.parts())

    def parts(self) -> dict[str, str]:
        return {name: value for name in self.__dataclass_fields__ if (value := getattr(self, name))}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.parts())


def fingerprint(parts: Parts) -> str:
    return f"fp_{short_hash(dict(parts))}"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def contrast(one: Parts, other: Parts, link: str = "against") -> str:
    """Each part that differs, as "dtype: float16 against bfloat16". Empty if none does."""
    names = sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
    return "; ".join(f"{name}: {one.get(name, 'none')} {link} {other.get(name, 'none')}" for name in names)
