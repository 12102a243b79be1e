"""Closes a thought that has used up its tokens, by narrowing its grammar's masks."""

from collections.abc import Sequence

from lockstep.router.text.grammar import ThoughtBudget
from lockstep.router.text.grammar.vocabulary import Vocabulary


class ThoughtCounter:
    """One sequence's. What it allows depends only on the tokens so far, so drafts and failovers change nothing."""

    def __init__(self, budget: ThoughtBudget, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._left = budget.tokens
        self._opening = budget.opening.encode()  # empty once it has been written
        self._closing = budget.closing.encode()
        self._closing_ids = vocabulary.spell_tag(budget.closing)
        self._forced = 0  # of those ids
        self._tail = b""
        self._over = False
        self._call_starts, self._call_end = [each.encode() for each in budget.call_starts], budget.call_end.encode()
        self._kept_bytes = max(map(len, [self._closing, self._call_end, *self._call_starts]))
        self._in_call = False

    def advance(self, token_id: int) -> None:
        if self._over:
            return
        text = self._tail + self._vocabulary.tokens[token_id]
        if self._opening:
            self._tail = text = text.lstrip(b"\n")
            if text.startswith(self._opening):
                self._opening = self._tail = b""
            elif not self._opening.startswith(text):
                self._over = True
            return
        if self._left <= 0 and not self._in_call:
            self._forced = self._forced + 1 if token_id == self._closing_ids[self._forced] else 0
        self._left -= 1
        self._tail = text[-self._kept_bytes :]
        if self._in_call:
            if self._call_end in text:
                self._in_call, self._tail = False, text.rpartition(self._call_end)[2]
        elif any(start in text for start in self._call_starts):
            self._in_call, self._tail = True, b""
        else:
            self._over = self._closing in text

    def within_budget(self, drafts: Sequence[int]) -> Sequence[int]:
        """The drafts whose masks cannot need narrowing."""
        return drafts if self._over else drafts[: max(self._left - 1, 0)]

    def narrow(self, masks: list[bytes]) -> list[bytes]:
        if self._over or self._opening or self._in_call or self._left > 0:
            return masks
        [mask], token_id = masks, self._closing_ids[self._forced]
        if not mask[token_id >> 3] >> (token_id & 7) & 1:
            return masks  # the grammar wants the rest of a character first
        return [(1 << token_id).to_bytes(len(mask), "little")]
