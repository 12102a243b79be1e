"""What Lockstep asks of transformers: a config with its defaults filled in, and a tokenizer from its other files.

Beside torch, transformers takes seconds to import and a hundred megabytes for good. So a `Helper` runs it without
torch, in a process that ends once it has answered.
"""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from lockstep.proto.runtime.errors import StartupError

Resolver = Callable[[Mapping[str, Any]], dict[str, Any]]

# A tiktoken file does not say how text is split into words. Only the code beside it does, which is never run.
_MOONSHOT_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_MOONSHOT_WORDS = "|".join(
    [
        r"\p{Han}+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_MOONSHOT_RESERVED_TOKENS = 256


def resolve_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """As the config class of `model_type` reads them, under their own keys and under the class's aliases."""
    from transformers import CONFIG_MAPPING

    if values["model_type"] not in CONFIG_MAPPING:
        raise StartupError(f"this version of transformers does not know {values['model_type']!r}; upgrade it")
    kind = CONFIG_MAPPING[values["model_type"]]
    kind.validate = lambda config: None  # it refuses some shapes that run well, and the shard checks all that it uses
    try:
        config = kind(**{kind.attribute_map.get(key, key): value for key, value in values.items()})
        resolved = json.loads(config.to_json_string(use_diff=False))
    except Exception as error:  # each class raises what it likes
        raise StartupError(
            f"transformers cannot read the model's config ({_one_line(error)}); "
            "mend config.json or set the value with --config-override"
        ) from None
    return resolved | {alias: resolved.get(key) for alias, key in kind.attribute_map.items()}


def convert_tokenizer(folder: str) -> str:
    """The text of the tokenizer.json that a folder lacks."""
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        if backend.get_vocab_size(with_added_tokens=False) < 64:  # with no files, it makes one of the special tokens
            raise ValueError("there is no vocabulary")
        return backend.to_str()
    except Exception as error:
        raise StartupError(
            f"{folder} has no tokenizer.json, and transformers cannot make one from its other files "
            f"({_one_line(error)}); download the model again"
        ) from None


def convert_tekken(path: str) -> dict[str, Any]:
    """What Mistral's tekken.json stands for. mistral-common writes the chat template for its version."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    try:
        converted = convert_tekken_tokenizer(path)
        converted.add_bos_token = True  # as Mistral's own code does
    except Exception as error:
        raise StartupError(f"transformers cannot read {path} ({_one_line(error)}); download it again") from None
    return {
        "tokenizer": converted.backend_tokenizer.to_str(),
        "special_tokens": converted.special_tokens_map,
        "chat_template": converted.chat_template,
    }


def convert_tiktoken(path: str, config: Mapping[str, Any]) -> str:
    """The text of a tokenizer.json for Moonshot's tiktoken.model. `config` is the tokenizer's."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    if not any(name in str(config.get("auto_map")) for name in _MOONSHOT_CLASSES):
        raise StartupError(
            f"{path} is not Kimi's or Moonlight's, by the auto_map in tokenizer_config.json, so only the model's own "
            "code knows how to split text for it; put a tokenizer.json in the folder"
        )
    try:
        backend = TikTokenConverter(path, pattern=_MOONSHOT_WORDS).converted()
        first, listed = backend.get_vocab_size(), config.get("added_tokens_decoder") or {}
        if first < 256:
            raise ValueError("there is no vocabulary")
        for token_id in range(first, first + _MOONSHOT_RESERVED_TOKENS):
            token = listed.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>", "special": True})
            backend.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
        return backend.to_str()
    except Exception as error:
        raise StartupError(f"transformers cannot read {path} ({_one_line(error)}); download it again") from None


class Helper:
    """The functions above, in a process that starts its imports at once."""

    def __init__(self) -> None:
        env = os.environ | {"TRANSFORMERS_VERBOSITY": "critical", "PYTHONWARNINGS": "ignore", "HF_HUB_OFFLINE": "1"}
        env["TIKTOKEN_CACHE_DIR"] = ""  # or it would keep a copy of each file by its path, and miss a change
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def resolve_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._call("resolve_config", values)

    def convert_tokenizer(self, folder: str) -> str:
        return self._call("convert_tokenizer", folder)

    def convert_tekken(self, path: str) -> dict[str, Any]:
        return self._call("convert_tekken", path)

    def convert_tiktoken(self, path: str, config: Mapping[str, Any]) -> str:
        return self._call("convert_tiktoken", path, config)

    def _call(self, function: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
            self._process.stdin.flush()
            result, error = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise StartupError("transformers ended before it had read the model's files; check its install") from None
        if error:
            raise StartupError(error)
        return result


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _serve() -> None:
    gc.disable()
    sys.modules["torch"] = None  # type: ignore[assignment]
    replies, sys.stdout = sys.stdout, sys.stderr
    import transformers.models.auto.configuration_auto  # noqa: F401

    served = resolve_config, convert_tokenizer, convert_tekken, convert_tiktoken
    functions: dict[str, Callable[..., Any]] = {each.__name__: each for each in served}
    for function, arguments in map(json.loads, sys.stdin):
        reply: tuple[Any, str | None]
        try:
            reply = functions[function](*arguments), None
        except StartupError as error:
            reply = None, str(error)
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    _serve()
