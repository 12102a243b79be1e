"""A GGUF's tokens, and which of them the model's own tokenizer matches whole."""

import re
from collections import Counter
from enum import IntEnum
from functools import cached_property
from typing import Any

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.header import Header
from lockstep.proto.source.interface import Json

SPACE = "▁"  # as SentencePiece spells it
_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ID_KEYS = {"unk": "unknown", "pad": "padding", "sep": "seperator"}  # sic
NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "mask")
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_TAG = re.compile(r"<.+>|\[.+\]")
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
# The converter marks these as control tokens by their looks: Gemma's spare ones, and Qwen's and Granite's for code.
_NOT_SPECIAL = re.compile(r"<unused\d+>|<\|(fim_[a-z]+|file_sep|filename|repo_?name)\|>")
# And it marks Gemma 4's special tags for calls and thoughts as plain ones.
_GEMMA_TAG = re.compile(r'<\|[a-z_]+>|<[a-z_]+\|>|<\|"\|>')
# Some well-known files have the tags of their turns as normal tokens, which no text is ever split into.
_TURN_TAG = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.fields = header.fields(_PREFIX)
        self.kind = "gemma4" if self.fields.text("pre", "") == "gemma4" else self.fields.text("model")
        self.tokens: list[str] = self.array("tokens", str)
        if not self.tokens:
            raise self.damaged("it has no tokens")
        self.types: list[int] = self.per_token("token_type", int) or [TokenType.NORMAL] * len(self.tokens)

    def array(self, key: str, kind: type) -> list[Any]:
        return self.header.array(_PREFIX + key, kind)

    def per_token(self, key: str, kind: type) -> list[Any]:
        if (values := self.array(key, kind)) and len(values) < len(self.tokens):
            raise self.damaged(f"{_PREFIX}{key} has {len(values):,} entries for {len(self.tokens):,} tokens")
        return values[: len(self.tokens)]

    def damaged(self, why: str) -> StartupError:
        return StartupError(f"the tokenizer in {self.header.where} is damaged ({why}); download or convert it again")

    def named_id(self, name: str) -> int | None:
        """Of "bos", "eot" and the like. Converters have written -1, signed or not, for a token that a model lacks."""
        key = f"{_ID_KEYS.get(name, name)}_token_id"
        if self.fields.has(key):
            token_id = self.fields.integer(key, minimum=-1, maximum=2**32 - 1)
        else:
            token_id = _SENTENCEPIECE_IDS.get(name, -1) if self.kind == "llama" else -1
        return token_id if 0 <= token_id < len(self.tokens) else None

    def named(self, name: str) -> str | None:
        """None for ordinary text too: the converter copies stale ids from config.json, such as a 0 that is "!"."""
        if (token_id := self.named_id(name)) is None:
            return None
        token = self.tokens[token_id]
        return token if token.strip() and (self.types[token_id] != TokenType.NORMAL or _TAG.fullmatch(token)) else None

    def normalizers(self, nfc: bool = False) -> list[Json]:
        """`nfc` is for files that are older than its key."""
        steps = {"nfc": "NFC", "lowercase": "Lowercase", "strip_accents": "StripAccents"}
        chosen = (step for key, step in steps.items() if self.fields.flag(f"normalizer.{key}", nfc and key == "nfc"))
        return [{"type": step} for step in chosen]

    @cached_property
    def templates(self) -> dict[str, str]:
        fields = self.header.fields()
        keys = {key.removeprefix(f"{_TEMPLATE}."): key for key in fields.values if key.startswith(f"{_TEMPLATE}.")}
        keys["default"] = _TEMPLATE
        return {name: source for name, key in keys.items() if (source := fields.text(key, ""))}

    @cached_property
    def added(self) -> dict[int, bool]:
        """The ids of the tokens that are matched whole, and whether each is special."""
        plain = {TokenType.NORMAL, TokenType.BYTE, TokenType.UNUSED}
        marked = [token_id for token_id, kind in enumerate(self.types) if kind not in plain]
        marked = [token_id for token_id in marked if not _BYTE.fullmatch(self.tokens[token_id])]  # Ollama marks those
        added = {token_id: self._is_special(token_id) for token_id in marked if not self._is_padding(token_id)}
        written = {tag[0] for source in self.templates.values() for tag in _TURN_TAG.finditer(source)}
        mistyped = (
            token_id for token_id, token in enumerate(self.tokens) if token in written and token_id not in added
        )
        named = (self.named_id(name) or 0 for name in NAMED_TOKENS if self.named(name))
        return dict(sorted((added | dict.fromkeys([*mistyped, *named], True)).items()))

    def ids(self, space: str = " ") -> dict[str, int]:
        """Without the rows that pad the embedding. `space` is how the vocabulary spells one."""
        size = len(self.tokens)
        while size and self._is_padding(size - 1) and size - 1 not in self.added:
            size -= 1
        tokens = [token or f"[PAD{token_id}]" for token_id, token in enumerate(self.tokens[:size])]
        ids = dict(zip(tokens, range(size), strict=True))
        if len(ids) < size:
            raise self.damaged(f"it has the token {Counter(tokens).most_common(1)[0][0][:80]!r} twice")
        for token in (tokens[token_id] for token_id in self.added):
            # The converter respells the runs of spaces that Gemma lists as added tokens.
            if not token.strip(" ") and space * len(token) not in ids:
                ids[space * len(token)] = ids.pop(token)
        return ids

    def _is_special(self, token_id: int) -> bool:
        if self.types[token_id] == TokenType.USER_DEFINED:
            return self.kind == "gemma4" and bool(_GEMMA_TAG.fullmatch(self.tokens[token_id]))
        return not _NOT_SPECIAL.fullmatch(self.tokens[token_id])

    def _is_padding(self, token_id: int) -> bool:
        """Converters have given these rows three types in turn."""
        token, kind = self.tokens[token_id], self.types[token_id]
        return not token or kind == TokenType.UNUSED or (kind != TokenType.NORMAL and bool(_PADDING.fullmatch(token)))
