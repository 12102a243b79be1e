"""Token ids to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from lockstep.router.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED_CHARACTER = 3  # in bytes, and so in tokens


class Detokenizer:
    """Gives each token the characters that it completes. A character that is never completed is left out."""

    __slots__ = ("_bytes", "_padding", "_pending", "_special", "_texts")

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        """Continues the tokens in `after`, or starts a text."""
        self._texts = tokenizer.token_text
        self._bytes = tokenizer.token_bytes
        self._special = tokenizer.special_ids
        self._pending = b""
        self._padding = tokenizer.pads_first_word
        for token_id in after[-_LONGEST_UNFINISHED_CHARACTER:]:
            self.push(token_id)
        if after:
            self._padding = False

    def push(self, token_id: int) -> str:
        text = self._texts[token_id]
        if text is None or self._pending or self._padding:
            text, self._pending, self._padding = self._advance(token_id)
        return text

    def peek(self, token_id: int) -> str:
        """What `push` would return."""
        return self._advance(token_id)[0]

    def _advance(self, token_id: int) -> tuple[str, bytes, bool]:
        if token_id in self._special:
            return self._texts[token_id] or "", self._pending, self._padding
        data = self._pending + self._bytes[token_id]
        text, used = utf_8_decode(data, "replace", False)
        return text.removeprefix(" ") if self._padding else text, data[used:], self._padding and not data


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """A whole text, special tokens included."""
    return "".join(map(Detokenizer(tokenizer).push, ids))
