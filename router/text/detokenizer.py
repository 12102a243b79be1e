"""Token ids to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from lockstep.router.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED_CHARACTER = 3  # in bytes, and so in tokens

# What a token leaves to the next: the bytes of an unfinished character, and whether the space that pads a text's first
# word is still to come. None, as nearly always, if there is neither.
Carry = tuple[bytes, bool] | None


class Detokenizer:
    """Gives each token the characters that it completes. A character that is never completed is left out."""

    __slots__ = ("_bytes", "_texts", "carry", "special_ids")

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        """Continues the tokens in `after`, or starts a text."""
        self._texts = tokenizer.token_text
        self._bytes = tokenizer.token_bytes
        self.special_ids = tokenizer.special_ids
        self.carry: Carry = (b"", True) if tokenizer.pads_first_word and not after else None
        for token_id in after[-_LONGEST_UNFINISHED_CHARACTER:]:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        text = self._texts[token_id]
        if text is None or self.carry:
            text, self.carry = self._advance(token_id, self.carry)
        return text

    def peek(self, token_id: int, carry: Carry) -> str:
        """What `push` would have returned when `self.carry` was that."""
        return self._advance(token_id, carry)[0]

    def _advance(self, token_id: int, carry: Carry) -> tuple[str, Carry]:
        if token_id in self.special_ids:
            return self._texts[token_id] or "", carry
        pending, padding = carry or (b"", False)
        data = pending + self._bytes[token_id]
        if not data:
            return "", carry
        text, used = utf_8_decode(data, "replace", False)
        return text.removeprefix(" ") if padding else text, (data[used:], False) if used < len(data) else None


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """A whole text, special tokens included."""
    return "".join(map(Detokenizer(tokenizer).push, ids))
