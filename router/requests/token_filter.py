"""Keeps a sequence to a list of tokens, and from a list of words, by the masks that also serve grammars."""

import asyncio
from collections.abc import Iterable, Sequence

from lockstep.router.engine.messages import Constraint
from lockstep.router.errors import InvalidRequest
from lockstep.router.requests.request import Request
from lockstep.router.text.tokenizer import Tokenizer


class TokenRules:
    """What one request allows. A mask here is an integer with a bit for each token."""

    def __init__(self, request: Request, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.everything = (1 << vocab_size) - 1
        self.mask_bytes = (vocab_size + 31) // 32 * 4
        self._vocab_size = vocab_size
        self._allowed = self._mask(request.allowed_ids) if request.allowed_ids else self.everything
        if not self._allowed:
            raise InvalidRequest(f"`allowed_token_ids` has no id that the model knows, from 0 to {vocab_size - 1}")
        spellings = {space + word.lstrip() for word in request.bad_words if word.strip() for space in ("", " ")}
        words = list(filter(None, (tokenizer.encode(each, add_special_tokens=False) for each in spellings)))
        self.longest_word = max(map(len, words), default=1)
        self._banned = self._mask(word[0] for word in words if len(word) == 1)
        self._words_after: dict[int, list[list[int]]] = {}  # by their last token but one
        for word in words:
            if len(word) > 1:
                self._words_after.setdefault(word[-2], []).append(word)

    def narrow(self, mask: int, output: list[int]) -> int:
        """For the token after `output`. A rule that would leave no token gives way."""
        begun = self._words_after.get(output[-1], []) if output else []
        endings = [word[-1] for word in begun if output[1 - len(word) :] == word[:-1]]
        mask = mask & self._allowed or mask
        return mask & ~(self._banned | self._mask(endings)) or mask

    def _mask(self, ids: Iterable[int]) -> int:
        bits = bytearray(self.mask_bytes)
        for token_id in ids:
            if token_id < self._vocab_size:
                bits[token_id >> 3] |= 1 << (token_id & 7)
        return int.from_bytes(bits, "little")


class TokenFilter:
    """One sequence's `Constraint`: its grammar's masks, if it has one, narrowed by the rules."""

    def __init__(self, rules: TokenRules, grammar: Constraint | None) -> None:
        self._rules = rules
        self._grammar = grammar
        self._recent: list[int] = []

    def advance(self, token_id: int) -> None:
        self._recent = [*self._recent[-self._rules.longest_word :], token_id]
        if self._grammar:
            self._grammar.advance(token_id)

    def masks(self, drafts: Sequence[int]) -> asyncio.Future[list[bytes]]:
        narrowed = asyncio.get_running_loop().create_future()

        def settle(wide: asyncio.Future[list[bytes]]) -> None:
            if error := wide.exception():
                narrowed.set_exception(error)
            else:
                narrowed.set_result(self._narrow([int.from_bytes(mask, "little") for mask in wide.result()], drafts))

        if self._grammar:
            self._grammar.masks(drafts).add_done_callback(settle)
        else:
            narrowed.set_result(self._narrow([self._rules.everything] * (len(drafts) + 1), drafts))
        return narrowed

    def close(self) -> None:
        if self._grammar:
            self._grammar.close()

    def _narrow(self, wide: list[int], drafts: Sequence[int]) -> list[bytes]:
        masks = []
        for count, mask in enumerate(wide):
            mask = self._rules.narrow(mask, [*self._recent, *drafts[:count]])
            masks.append(mask.to_bytes(self._rules.mask_bytes, "little"))
            if count < len(drafts) and not mask >> drafts[count] & 1:
                break
        return masks
