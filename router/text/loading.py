"""Reads a model's tokenizer and chat templates from its source."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import tokenizers

from lockstep.proto.identity import Identity, short_hash
from lockstep.proto.revisions import REVISIONS
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.settings import CPU_HELPER_BYTES, ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.interface import ModelSource, Part
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.control import find_control_tokens
from lockstep.router.text.inputs import Frame, InputRules
from lockstep.router.text.tokenizer import Tokenizer

_DECIDING_LIBRARIES = ("tokenizers", "jinja2", "llguidance")  # another version may give other ids or masks
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class ModelText:
    tokenizer: Tokenizer
    templates: ChatTemplates
    identity: Identity  # the parts that decide which ids a request becomes, and where it ends
    inputs: InputRules


def load_text(
    model_path: str | os.PathLike[str],
    tokenizer_config_path: str | None = None,
    helper_bytes: int = CPU_HELPER_BYTES,
    config_overrides: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
    lower_case: bool = False,
) -> ModelText:
    """Raises StartupError. Takes a few tenths of a second."""
    # Calls come from several threads already, so the library's pool of a thread a core would only cost memory.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    model = open_source(model_path)
    given = read_json(tokenizer_config_path) if tokenizer_config_path else None
    config = model.tokenizer_config(given)
    backend = parse_tokenizer(source := model.tokenizer(), model.where("tokenizer"))
    try:
        named = {name: _content(token) for name, token in _named_tokens(config)}
        _add_tokens(backend, config, named)
        sources = _by_name(chat_template or (given or {}).get("chat_template") or model.chat_templates(config))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        where = tokenizer_config_path or model.where("tokenizer_config")
        raise StartupError(
            f"{where} has a malformed token or chat template entry ({error!r}); mend it or download it again"
        ) from None
    # Only the tags in it matter, and those in its regular expressions are escaped.
    response = str(config.get("response_template") or "").replace("\\", "")
    eos_ids = _eos_ids(model, backend, named.get("eos_token"), config_overrides or {})
    tokens = backend.get_added_tokens_decoder()
    added = {token.content: token.special or id in eos_ids for id, token in tokens.items()}
    control = find_control_tokens(added, [*sources.values(), response])
    if lower_case:
        steps = [tokenizers.normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    saved_side = (backend.truncation or {}).get("direction")
    tokenizer = Tokenizer(backend, eos_ids, control.spellings)
    inputs = InputRules(
        single=Frame.of(backend.encode("a")),
        pair=Frame.of(backend.encode("a", "a")),
        truncation_side="left" if config.get("truncation_side", saved_side) == "left" else "right",
    )
    identity = Identity(
        tokenizer=short_hash([source, {id: (token.content, token.special) for id, token in tokens.items()}, named]),
        chat_template=short_hash([sources, response]),
        eos_token_ids=", ".join(map(str, sorted(eos_ids))),
        libraries=", ".join(f"{name} {version(name)}" for name in _DECIDING_LIBRARIES),
        router_revision=str(REVISIONS["router"]),
    )
    return ModelText(tokenizer, ChatTemplates(sources, named, helper_bytes, response, control), identity, inputs)


def check_same_vocabulary(model: ModelSettings, draft: ModelSettings) -> None:
    """Tokens that were added to one of them may differ: a draft of those is merely rejected."""
    sources = (open_source(each.path) for each in (model, draft))
    ours, theirs = (parse_tokenizer(each.tokenizer(), each.where("tokenizer")) for each in sources)
    added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
    # A GGUF keeps its added tokens in the vocabulary, and a tokenizer.json may or may not.
    unshared = ours.get_vocab(False).items() ^ theirs.get_vocab(False).items()
    if differing := [(token, number) for token, number in unshared if number not in added]:
        token, number = min(differing, key=lambda item: item[1])
        raise StartupError(
            f"--draft-model {draft.model_id} has another vocabulary than {model.model_id}, first at id {number} "
            f"({token!r}); choose a draft model with the same tokenizer"
        )


def parse_tokenizer(source: str, where: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(source)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the library raises nothing narrower: some bad merges make it panic
        raise StartupError(f"{where} is not a valid tokenizer ({error}); download or save it again") from None


def _content(token: Any) -> str:
    """A token is saved as its text, or as an object with options."""
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise TypeError(f"{token!r} is not a token")
    return text


def _named_tokens(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, config[name]) for name in _NAMED_TOKENS if config.get(name))
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(key), dict):
            yield from config[key].items()


def _add_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: dict[str, str]) -> None:
    """The config may list tokens that the tokenizer lacks, and mark others as special."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder") or {}
    entries = {listed[key]["content"]: dict(listed[key]) for key in sorted(listed, key=int)}
    extra = [_content(token) for key in _TOKEN_LISTS if isinstance(config.get(key), list) for token in config[key]]
    for content in [*named.values(), *extra]:
        options = {name: getattr(known[content], name) for name in _TOKEN_OPTIONS} if content in known else {}
        entries.setdefault(content, {"normalized": False} | options)["special"] = True
    tokens = [
        tokenizers.AddedToken(content, **{name: entry[name] for name in _TOKEN_OPTIONS if name in entry})
        for content, entry in entries.items()
    ]
    backend.add_tokens([token for token in tokens if token.content not in known or token != known[token.content]])


def _eos_ids(
    model: ModelSource, backend: tokenizers.Tokenizer, eos_token: str | None, overrides: Mapping[str, Any]
) -> frozenset[int]:
    """Those at which transformers stops, and the tokenizer's own."""
    generation, config = model.generation_config(), model.config() if model.has("config") else {}
    part: Part = "generation_config" if "eos_token_id" in generation else "config"
    ids = _listed_eos_ids("--config-override", {"eos_token_id": overrides.get("eos_token_id")})
    ids = ids or _listed_eos_ids(model.where(part), generation if part == "generation_config" else config)
    if eos_token is not None and (eos_id := backend.token_to_id(eos_token)) is not None:
        ids.append(eos_id)
    return frozenset(ids or _listed_eos_ids(model.where("config"), config))


def _listed_eos_ids(source: str, config: Mapping[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise StartupError(f"{source} has eos_token_id {value!r}; make it a token id or a list of them")
    ids, text = [token_id for token_id in ids if 0 <= token_id < 2**31], config.get("text_config")
    return _listed_eos_ids(source, text) if isinstance(text, dict) and not ids else ids


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    named = {entry["name"]: entry["template"] for entry in templates} if isinstance(templates, list) else templates
    if not all(isinstance(source, str) for source in named.values()):
        raise TypeError("a chat template is not a string")
    return named
