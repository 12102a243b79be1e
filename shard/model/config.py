"""Reads config.json, with the flags that change it, into a `ModelSpec`."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import Resolver, resolve_config
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.fields import Fields, with_overrides
from lockstep.proto.source.images import read_image_processor
from lockstep.proto.source.task import Task, read_task
from lockstep.shard.model.families.reading import FULL, SLIDING, Config, Vision
from lockstep.shard.model.families.table import ALIASES, ENCODERS, FAMILIES, MULTIMODAL, ONCE_FLAT, REFUSALS
from lockstep.shard.model.families.towers import TOWERS
from lockstep.shard.model.rope import ORIGINAL
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.tasks import with_task
from lockstep.shard.model.tying import with_stored_head
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.weights.checkpoint import WIDE_DTYPES, stored_dtype
from lockstep.shard.weights.formats import Formats, choose_formats
from lockstep.shard.weights.published import find_scheme

log = logging.getLogger(__name__)

MAX_LAYERS = 1024
DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in WIDE_DTYPES.values()}
OWN_KEYS = ("architectures", "dtype", "quantization_config", "eos_token_id")  # read as they are stored
ROPE_KEYS = ("rope_theta", "partial_rotary_factor")  # at the top of older configs


def load_config(
    settings: ModelSettings,
    max_total_tokens: int | None = None,
    resolve: Resolver = resolve_config,
    on_cpu: bool = True,
    max_input_tokens: int | None = None,
) -> ModelSpec:
    source = open_source(settings.path)
    stored = source.config()
    overrides = {_one_spelling(key): value for key, value in settings.config_overrides.items()}

    def read(overrides: dict[str, Any]) -> tuple[ModelSpec, set[str]]:
        values = _complete(stored, overrides, resolve)
        task = read_task(replace(settings, config_overrides=overrides))
        formats = _read_formats(Fields(values), settings, on_cpu, task)
        longest = max_total_tokens if task.kind == "generate" else max_input_tokens or max_total_tokens
        config = Config(values, formats, longest or task.max_tokens, 0 if task.pooling else len(task.labels))
        if task.kind != "generate":
            config.require("is_causal", not task.encoder)
        spec = with_task((FAMILIES | ENCODERS)[config.family](config), task, source)
        stated = values.get("max_position_embeddings")
        longest_asked = longest or (max_input_tokens or 0) + 1
        if isinstance(stated, int) and longest_asked <= stated and not _surely_stretched(stored, overrides):
            spec = replace(spec, max_positions=min(spec.max_positions, stated))
        return spec, config.asked

    spec, asked = read(overrides)
    eos_ids = overrides.get("eos_token_id") or []
    eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
    if not all(type(token) is int and 0 <= token < spec.vocab_size for token in eos_ids):
        raise Fields(overrides).invalid("eos_token_id", f"a token id below {spec.vocab_size}, or a list of them")
    if tower := _read_tower(settings, stored, spec, resolve):
        asked |= {"vision_config"}
    # A key that no family reads may still act through transformers, and the router reads the end token.
    for key in sorted(set(map(_head, overrides)) - asked - {"eos_token_id", "dtype", "quantization_config"}):
        with suppress(StartupError):
            without, _ = read({other: value for other, value in overrides.items() if _head(other) != key})
            if (without, without.task) == (spec, spec.task):
                given = next(each for each in settings.config_overrides if _head(_one_spelling(each)) == key)
                log.warning("--config-override %s has no effect on this %s model", given, spec.family)
    return replace(with_stored_head(spec, Path(settings.path)), tower=tower)


def _read_tower(
    settings: ModelSettings, stored: dict[str, Any], text: ModelSpec, resolve: Resolver
) -> TowerSpec | None:
    if not (processor := read_image_processor(settings)):
        return None
    values = with_overrides(stored, _tower_overrides(settings))
    for key in ("num_hidden_layers", "depth"):
        Fields(values).child("vision_config").integer(key, 1, minimum=0, maximum=MAX_LAYERS)
    whole = Fields(resolve({key: value for key, value in values.items() if key not in (*OWN_KEYS, "text_config")}))
    # In 4 bits, SmolVLM's tower gives rows that are a quarter off. In 8, they are 3% off.
    formats = replace(text.formats, quantize="int8") if text.formats.quantize == "int4" else text.formats
    config = Config(whole.child("vision_config").values, formats, None, prefix="vision_config.")
    return TOWERS[stored["model_type"]](Vision(config, whole, processor, text))


def _tower_overrides(settings: ModelSettings) -> dict[str, Any]:
    return {key: value for key, value in settings.config_overrides.items() if _head(key) == "vision_config"}


def _surely_stretched(stored: dict[str, Any], overrides: dict[str, Any]) -> bool:
    """Some configs count the scaled positions in `max_position_embeddings`, and some the original ones.

    So only a factor that the user gave, or an original length that is stated, takes an unset limit beyond it.
    """
    return _has_key(overrides, "factor") or _has_key(overrides, ORIGINAL) or _has_key(_text_config(stored), ORIGINAL)


def _has_key(values: object, name: str) -> bool:
    """At any depth, or at the end of a dotted key."""
    return isinstance(values, dict) and any(
        value is not None and (key.rpartition(".")[2] == name or _has_key(value, name)) for key, value in values.items()
    )


def _complete(stored: dict[str, Any], overrides: dict[str, Any], resolve: Resolver) -> dict[str, Any]:
    """The language model's config, with the overrides and transformers' defaults. Its rope is all in `rope_scaling`."""
    rope_overrides = {key: value for key, value in overrides.items() if _head(key) == "rope_scaling"}
    values = with_overrides(
        _text_config(stored), {key: overrides[key] for key in overrides if key not in rope_overrides}
    )
    kind = Fields(values).text("model_type")
    values["model_type"] = ALIASES.get(kind, kind)
    _check_kind(Fields(values))
    for key in ("num_hidden_layers", "n_layer", "n_layers"):  # transformers would make a list that long
        Fields(values).integer(key, 1, maximum=MAX_LAYERS)
    for key in ("num_attention_heads", "n_head", "n_heads"):  # and divide by these
        Fields(values).integer(key, 1)
    own = {key: values.pop(key, None) for key in OWN_KEYS}
    if not Fields(values).child("rope_scaling").values:
        values.pop("rope_scaling", None)
    resolved = resolve(json.loads(json.dumps(values), object_hook=_untagged))
    resolved["rope_scaling"] = resolved.get("rope_parameters") or {}
    return _override_rope(resolved, rope_overrides) | own | {"text_eos_token_id": _trained_end(stored)}


def _trained_end(stored: dict[str, Any]) -> object:
    """The language model's own first end token, which may be part of its arithmetic. No override moves it."""
    ids = (Fields(stored).child("text_config").values or stored).get("eos_token_id")
    return next(iter(ids), None) if isinstance(ids, list) else ids


def _untagged(value: dict[str, Any]) -> object:
    """transformers saves a float that JSON lacks as an object."""
    return next((float(name) for name in ("Infinity", "-Infinity", "NaN") if value == {"__float__": name}), value)


def _text_config(stored: dict[str, Any]) -> dict[str, Any]:
    def respelled(values: Mapping[str, Any]) -> dict[str, Any]:
        others = {key: value for key, value in values.items() if key != "torch_dtype"}
        return others | {"dtype": values.get("dtype") or values.get("torch_dtype")}

    outer, kind = respelled(stored), stored.get("model_type")
    if not isinstance(kind, str) or kind not in MULTIMODAL:
        return outer
    shared = {key: outer[key] for key in (*OWN_KEYS, "tie_word_embeddings") if outer.get(key) is not None}
    text = respelled(Fields(stored).child("text_config").values or (stored if kind in ONCE_FLAT else {}))
    if text.get("model_type") in (None, kind):
        text["model_type"] = MULTIMODAL[kind]
    if kind in ONCE_FLAT and text.get("tie_word_embeddings"):  # transformers 4 saved it there, and false at the top
        shared.pop("tie_word_embeddings", None)
    return text | shared


def _one_spelling(key: str) -> str:
    head, dot, rest = key.removeprefix("text_config.").partition(".")
    renamed = {"torch_dtype": "dtype", "rope_parameters": "rope_scaling"}
    key = f"rope_scaling.{head}" if head in ROPE_KEYS else renamed.get(head, head) + dot + rest
    return re.sub(r"^(rope_scaling\.(\w+\.)?)type$", r"\1rope_type", key)


def _head(key: str) -> str:
    return key.partition(".")[0]


def _override_rope(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Where layers differ, an override that names no type of layer is for those that attend to everything."""
    for key, value in overrides.items():
        target, rest = values["rope_scaling"], key.removeprefix("rope_scaling")
        names_a_type = _head(rest[1:]) in (FULL, SLIDING) or (isinstance(value, dict) and FULL in value)
        if isinstance(target, dict) and isinstance(target.get(FULL), dict) and not names_a_type:
            target, key = target[FULL], f"rope_scaling.{FULL}{rest}"
        if not rest and isinstance(target, dict) and isinstance(value, dict | None):
            value = {kept: target[kept] for kept in ROPE_KEYS if kept in target} | (value or {})
        values = with_overrides(values, {key: value})
    return values


def _check_kind(config: Fields) -> None:
    name = config.text("model_type")
    if name.removesuffix("_text") not in FAMILIES | ENCODERS:
        signs = [name, *(key for key, value in config.values.items() if value)]
        found = (f"{why}, which" for sign, why in REFUSALS.items() if any(re.fullmatch(sign, each) for each in signs))
        raise StartupError(
            " ".join([f"the model type {name!r}", *next(found, "").split()])
            + f" is not supported yet; choose a model of {', '.join(sorted(FAMILIES | ENCODERS))}"
        )


def _read_formats(config: Fields, settings: ModelSettings, on_cpu: bool, task: Task) -> Formats:
    published = find_scheme(config.child("quantization_config"), Path(settings.path))
    dtype = DTYPES_BY_NAME.get(settings.dtype or config.text("dtype", "")) or stored_dtype(Path(settings.path))
    return choose_formats(settings, dtype, published, on_cpu, pools=task.kind != "generate")
