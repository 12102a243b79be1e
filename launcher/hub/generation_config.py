"""The sampling defaults that a model's makers saved beside it."""

from typing import Any

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.sampling import MAX_LOGIT_BIASES, RANGES
from lockstep.proto.source import open_source

_NAMES = ("temperature", "top_k", "top_p", "typical_p", "min_p", "repetition_penalty")


def sampling_defaults(folder: str) -> dict[str, Any]:
    source = open_source(folder)
    config, path = source.generation_config(), source.where("generation_config")
    if config.get("do_sample") is False:
        config["temperature"] = 0.0
    if config.get("top_k") == -1:
        config["top_k"] = 0
    defaults = {name: config[name] for name in _NAMES if config.get(name) is not None}
    for name, value in defaults.items():
        is_number = type(value) is int or (type(value) is float and name != "top_k")
        if problem := RANGES[name].problem(name, value) if is_number else f"`{name}` has the wrong type":
            raise StartupError(f"{path}: {problem}, not {value!r}; mend it, or pass --generation-config none")
    if not (suppressed := config.get("suppress_tokens")):
        return defaults
    is_ids = isinstance(suppressed, list) and all(type(token) is int and token >= 0 for token in suppressed)
    if not is_ids or len(suppressed) > MAX_LOGIT_BIASES:
        raise StartupError(
            f"{path}: `suppress_tokens` must be a list of at most {MAX_LOGIT_BIASES} token ids; "
            "mend it, or pass --generation-config none"
        )
    return defaults | {"suppress_tokens": sorted(set(suppressed))}
