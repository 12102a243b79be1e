"""Logprobs and top lists, packed as the shards send them. As Python objects they would take twenty times as much."""

from array import array
from collections.abc import Iterable, Sequence

Top = Sequence[tuple[int, float]]  # (id, logprob), best first

_NO_TOKEN = (-1, 0.0)  # fills up a top list that a grammar or a warper cut short


def row_bytes(top_n: int) -> int:
    return 4 + 8 * top_n


def top_list(ids: Iterable[int], logprobs: Iterable[float]) -> Top:
    """A packed row, without its filling."""
    return [pair for pair in zip(ids, logprobs, strict=True) if pair[0] >= 0]


class Scores:
    """One row for each token, with up to `top_n` alternatives."""

    __slots__ = ("_top_ids", "_top_logprobs", "_top_n", "logprobs")

    def __init__(self, top_n: int) -> None:
        self.logprobs = array("f")
        self._top_n = top_n
        self._top_ids = array("i")
        self._top_logprobs = array("f")

    def __len__(self) -> int:
        return len(self.logprobs)

    def append(self, logprob: float, top: Top) -> None:
        self.logprobs.append(logprob)
        if self._top_n:
            ids, logprobs = zip(*top, *[_NO_TOKEN] * (self._top_n - len(top)), strict=True)
            self._top_ids.extend(ids)
            self._top_logprobs.extend(logprobs)

    def top(self, row: int) -> Top:
        cells = slice(row * self._top_n, (row + 1) * self._top_n)
        return top_list(self._top_ids[cells], self._top_logprobs[cells])

    def clear(self) -> None:
        del self.logprobs[:], self._top_ids[:], self._top_logprobs[:]
