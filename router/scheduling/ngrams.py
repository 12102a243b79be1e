"""Guesses a sequence's next tokens from what followed the same tokens earlier in it."""

from array import array
from collections import defaultdict

from lockstep.router.scheduling.sequence import Sequence
from lockstep.router.scheduling.speculator import DraftSource, Proposal

_NGRAMS = (2, 4, 8)
_PRIORS = (0.3, 0.6, 0.9)  # how often a match of at least that length predicts the next token, until it is measured
_LEARNING_RATE = 0.15
_WORTHWHILE = 0.3  # the chance of being kept that repays a row, and the step's not being planned ahead
_PATIENCE = 6  # how many tokens an edit may take before a copy is considered over
_CATCH_UP = 32
_TOKEN_BYTES = 4


class Ngrams(DraftSource):
    name = "ngrams"

    def __init__(self) -> None:
        self.states: dict[Sequence, Matcher] = defaultdict(Matcher)

    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> Proposal | None:
        matcher = self.states[sequence]
        draft = matcher.propose(sequence.tokens, limit)
        return Proposal(self, len(draft), 1 + matcher.expected, draft) if draft or matcher.copying else None


class Matcher:
    """Follows an earlier occurrence of the sequence's last tokens.

    Each prediction is checked against the token that came, drafted or not. So backing off and starting again cost no
    rows: it always knows how well it would have done.
    """

    def __init__(self) -> None:
        self._text = bytearray()  # searching bytes is fast enough to need no index
        self._source = 0  # the position of the token that is predicted to come next
        self._matched = 0  # how many tokens before it equal the last ones; 0 if there is no prediction
        self._accuracy = list(_PRIORS)
        self._copied_until = -_PATIENCE
        self.expected = 0.0  # how many of the last proposal's tokens

    @property
    def copying(self) -> bool:
        """Whether a long match ended so lately that another is likely."""
        return len(self._text) // _TOKEN_BYTES - self._copied_until < _PATIENCE

    def propose(self, tokens: "array[int]", limit: int) -> list[int]:
        """Up to `limit` tokens that are likely enough to follow. `tokens` only ever grows between calls."""
        self._read(tokens)
        self.expected = 0.0
        if not self._matched:
            return []
        draft: list[int] = []
        chance = 1.0
        for ahead in range(limit):
            chance *= self._accuracy[_grade(self._matched + ahead)]
            if chance < _WORTHWHILE:
                break
            self.expected += chance
            position = self._source + ahead
            draft.append(tokens[position] if position < len(tokens) else draft[position - len(tokens)])
        return draft

    def _read(self, tokens: "array[int]") -> None:
        seen = len(self._text) // _TOKEN_BYTES
        self._text += tokens[seen:].tobytes()
        if len(tokens) - seen > _CATCH_UP:
            self._matched = 0
        for position in range(seen, len(tokens)):
            if not self._matched:
                break
            right = tokens[position] == tokens[self._source]
            grade = _grade(self._matched)
            self._accuracy[grade] += _LEARNING_RATE * (right - self._accuracy[grade])
            self._source += 1
            self._matched = self._matched + 1 if right else 0
            if self._matched >= _NGRAMS[-1]:
                self._copied_until = position + 1
        if not self._matched:
            self._search()

    def _search(self) -> None:
        """Finds the latest occurrence of the longest n-gram that ends the sequence."""
        end = len(self._text) - _TOKEN_BYTES
        for length in _NGRAMS:
            ngram = self._text[-length * _TOKEN_BYTES :]
            found = self._text.rfind(ngram, 0, end)
            while found > 0 and found % _TOKEN_BYTES:
                found = self._text.rfind(ngram, 0, found + len(ngram) - 1)
            if found < 0:
                return
            end = found + len(ngram)
            self._source, self._matched = end // _TOKEN_BYTES, length


def _grade(matched: int) -> int:
    return (matched >= _NGRAMS[1]) + (matched >= _NGRAMS[2])
