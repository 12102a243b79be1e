"""The ids of what is embedded, reranked or classified, as sentence-transformers makes them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, Self

import tokenizers

Side = Literal["left", "right"]  # the end that truncation cuts off


@dataclass(slots=True)
class Clip:
    """The tokens of a text, or as many from one end as any input can use."""

    ids: list[int]
    count: int  # of all that were read
    whole: bool = True  # False: reading stopped early, so the text has more


@dataclass(slots=True)
class Encoded:
    ids: "array[int]"
    types: bytes = b""  # each token's type as int32; empty if all are 0


@dataclass(frozen=True)
class Frame:
    """The tokens that a tokenizer or a template puts around one text, or around and between two."""

    ids: Sequence[list[int]]  # before each text, and after the last
    types: Sequence[list[int]] = ()  # likewise; empty if all are 0
    text_types: Sequence[int] = ()

    @classmethod
    def of(cls, probe: tokenizers.Encoding) -> Self:
        """From the encoding of a sample text or pair."""
        ids: list[list[int]] = [[]]
        types: list[list[int]] = [[]]
        text_types, last = [], None
        for token, kind, text in zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True):
            if text is None:
                ids[-1].append(token)
                types[-1].append(kind)
            elif text != last:
                ids.append([])
                types.append([])
                text_types.append(kind)
                last = text
        return cls(ids, types, text_types) if any(probe.type_ids) else cls(ids)

    @classmethod
    def shared_by(cls, one: list[int], other: list[int]) -> Self:
        """From a template's renderings of two different texts."""
        opening = _common_start(one, other)
        return cls([opening, _common_start(one[len(opening) :][::-1], other[::-1])[::-1]])

    @property
    def size(self) -> int:
        return sum(map(len, self.ids))

    def around(self, *texts: list[int]) -> Encoded:
        ids, types = array("i", self.ids[0]), b""
        for text, after in zip(texts, self.ids[1:], strict=True):
            ids.fromlist(text + after)
        if self.types:
            kinds = array("i", self.types[0])
            for text, kind, after in zip(texts, self.text_types, self.types[1:], strict=True):
                kinds += array("i", [kind]) * len(text) + array("i", after)
            types = kinds.tobytes()
        return Encoded(ids, types)

    def inside(self, ids: list[int]) -> tuple["Frame", list[int]]:
        """The part of this frame of one text that those ids have, and the rest of them."""
        opening, closing = self.ids
        opening = opening if ids[: len(opening)] == opening else []
        closing = closing if ids[len(ids) - len(closing) :] == closing else []
        return Frame([opening, closing]), ids[len(opening) : len(ids) - len(closing)]


@dataclass(frozen=True, kw_only=True)
class InputRules:
    """What a model's tokenizer files say about its inputs."""

    single: Frame
    pair: Frame
    truncation_side: Side


def cut(ids: list[int], most: int, side: Side) -> list[int]:
    return ids[:most] if side == "right" else ids[max(len(ids) - most, 0) :]


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of an overlong pair keeps. Where both are cut, the longer has the odd one."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _common_start(one: list[int], other: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda both: both[0] == both[1], zip(one, other, strict=False))]
