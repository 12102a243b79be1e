"""Text to token ids, and each id's bytes."""

import math
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import TypeVar

import tokenizers

from lockstep.router.text.control import Prompt
from lockstep.router.text.inputs import Clip, Frame, Side, cut
from lockstep.router.text.plain_encoder import PlainEncoder, Span

# The library needs hundreds of bytes for each character, so long texts pass through it a window at a time.
WINDOW_CHARS = 32_768
OVERLAP_CHARS = 2_048
_MOST_UNBROKEN_CHARS = 2 * WINDOW_CHARS  # of an input to embed: a longer run of spaces, or word, is read in parts

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

Value = TypeVar("Value")


@dataclass(slots=True)
class Piece:
    """A token and the part of the input that it covers, in UTF-8 bytes."""

    id: int
    text: str
    start: int
    stop: int


class Pieces:
    """Those of one text, packed: as objects they take fifteen times as much."""

    def __init__(self, text: str, pieces: Iterable[Piece]) -> None:
        self._utf8 = text.encode()
        self.ids, self._starts, self._stops = array("i"), array("I"), array("I")
        for piece in pieces:
            self.ids.append(piece.id)
            self._starts.append(piece.start)
            self._stops.append(piece.stop)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Piece]:
        for token_id, start, stop in zip(self.ids, self._starts, self._stops, strict=True):
            yield Piece(token_id, self._utf8[start:stop].decode(), start, stop)

    @property
    def text(self) -> str:
        return self._utf8.decode()

    @property
    def held_bytes(self) -> int:
        return len(self._utf8) + 12 * len(self)


class _Table(dict[int, Value]):
    """Filled on first use, since a whole vocabulary would delay the launch."""

    def __init__(self, compute: Callable[[int], Value]) -> None:
        self._compute = compute

    def __missing__(self, token_id: int) -> Value:
        value = self[token_id] = self._compute(token_id)
        return value


class Tokenizer:
    """Safe to share between threads. An id beyond the vocabulary, as padded embeddings have, stands for no bytes.

    A `Prompt` has the control tokens that it lists. Any other text has those that it spells.
    """

    def __init__(self, backend: tokenizers.Tokenizer, eos_ids: frozenset[int], control: Container[str] = ()) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self.spelling: Callable[[int], str | None] = backend.id_to_token  # in the vocabulary
        added = backend.get_added_tokens_decoder()
        self.eos_ids = eos_ids
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = eos_ids | {token_id for token_id, token in added.items() if token.special}
        self.tag_ids = {token_id for token_id, text in self.added_tokens.items() if text[0] == "<" and text[-1] == ">"}
        self.token_bytes: dict[int, bytes] = _Table(self.bytes_of)
        self.token_text: dict[int, str | None] = _Table(self._text_of)  # None where the bytes are no whole characters

        decode = backend.decoder.decode if backend.decoder else " ".join
        self._decode: Callable[[list[str]], str] = decode
        self._alphabet = _byte_alphabet() if decode(["a", "Ġ"]) == "a " else None
        self._byte_fallback = decode(["a", "<0x62>"]) == "ab"
        self.pads_first_word: bool = decode(["▁a"]) == "a"  # with a space that is not the text's, as SentencePiece does
        self.opening, self.closing = (*Frame.of(backend.encode("a")).ids, [])[:2]
        control_ids = {token: token_id for token_id, token in self.added_tokens.items() if token in control}
        self._control_ids = frozenset(control_ids.values())
        self._plain = PlainEncoder(backend, control_ids)

    def token_to_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode(
        self, text: str, add_special_tokens: bool, *, last: int | None = None, limit: int | None = None
    ) -> list[int]:
        """The ids of `text`, or only the `last` so many. Past `limit` ids, the rest of a long text is left unread."""
        opening, closing = (self.opening, self.closing) if add_special_tokens else ([], [])
        room = None if last is None else last - len(opening) - len(closing)
        if room is not None and room <= 0:
            opening, closing, room = [], [], last
        ids: list[int] = []
        for run, _ in self._runs(text):
            ids += run
            if room is not None:
                del ids[:-room]
            elif limit is not None and len(ids) > limit:
                break
        return opening + ids + closing

    def clip(self, texts: Sequence[str], most: int, side: Side, count_all: bool = False) -> list[Clip]:
        """Up to `most` ids of each raw text, without special tokens. `side` is the end whose tokens may be dropped."""
        short = [text for text in texts if len(text) <= WINDOW_CHARS]
        encodings = iter(self._backend.encode_batch_fast(short, add_special_tokens=False) if short else ())
        clips = []
        for text in texts:
            clip = Clip([], 0)
            runs = self._runs(text, _MOST_UNBROKEN_CHARS) if len(text) > WINDOW_CHARS else [(next(encodings).ids, [])]
            for run, _ in runs:
                if clip.count > most and side == "right" and not count_all:
                    clip.whole = False
                    break
                clip.ids = cut(clip.ids + run, most, side)
                clip.count += len(run)
            clips.append(clip)
        return clips

    def shorten(self, text: str, most: int, side: Side) -> slice:
        """The part of the text that is left once it is cut to `most` tokens."""
        spans = chain.from_iterable(spans for _, spans in self._runs(text, _MOST_UNBROKEN_CHARS))
        if side == "right":
            return slice(next((start for start, _ in islice(spans, most, None)), None))
        last = deque(spans, most + 1)
        return slice(last[1][0] if len(last) > most else 0, None)

    def spans(self, text: str) -> Iterator[tuple[int, Span]]:
        """Each token's id and characters, without special tokens."""
        return chain.from_iterable(zip(*run, strict=True) for run in self._runs(text))

    def pieces(self, text: str, add_special_tokens: bool) -> Iterator[Piece]:
        if add_special_tokens:
            yield from (Piece(token_id, "", 0, 0) for token_id in self.opening)
        position = position_bytes = 0
        for ids, spans in self._runs(text):
            for token_id, (start, stop) in zip(ids, spans, strict=True):
                position_bytes += len(text[position:start].encode()) - len(text[start:position].encode())
                position = start
                covered = text[start:stop]
                yield Piece(token_id, covered, position_bytes, position_bytes + len(covered.encode()))
        if add_special_tokens:
            yield from (Piece(token_id, "", 0, 0) for token_id in self.closing)

    def bytes_of(self, token_id: int) -> bytes:
        """`token_bytes` remembers these."""
        token = self.spelling(token_id)
        if token is None:
            return b""
        if self._alphabet is not None:
            if token_id in self.added_tokens or not all(letter in self._alphabet for letter in token):
                return token.encode()
            return bytes(self._alphabet[letter] for letter in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # After another token, because a decoder strips the space from the first.
        return self._decode(["a", token])[1:].encode()

    def _reads_too_much(self, ids: list[int], spans: list[Span], control_spans: list[Span]) -> bool:
        """Whether it has a control token anywhere else. Only ids can tell, since a normalizer makes new spellings."""
        place = 0
        for start, stop in compress(spans, map(self._control_ids.__contains__, ids)):
            while place < len(control_spans) and control_spans[place][1] <= start:
                place += 1
            if place == len(control_spans) or control_spans[place][0] >= stop:
                return True
            place += 1
        return False

    def _window(self, text: str, start: int, stop: int) -> tuple[list[int], list[Span]]:
        # A line break takes the padding space, which would otherwise shift every token of a long repetition.
        lead = "\n" if start and self.pads_first_word else ""
        part = lead + text[start:stop]
        [encoding] = self._backend.encode_batch([part], add_special_tokens=False)  # only this call lets go of the GIL
        ids, spans, shift = encoding.ids, encoding.offsets, start - len(lead)
        if isinstance(text, Prompt):
            inside = range(bisect_left(text.starts, start), bisect_right(text.stops, stop))
            own = [(text.starts[index] - shift, text.stops[index] - shift) for index in inside]
            if self._reads_too_much(ids, spans, own):
                ids, spans = self._plain.encode(part, own)
        return ids, [(first + shift, last + shift) for first, last in spans] if shift else spans

    def _runs(self, text: str, widest: float = math.inf) -> Iterator[tuple[list[int], list[Span]]]:
        """The text's tokens in consecutive runs. Two windows are joined only where they agree; else the first grows.

        One that has grown to `widest` characters is joined in any case.
        """
        start, seam, stop = 0, 0, WINDOW_CHARS
        ids, spans = self._window(text, start, stop)
        while stop < len(text):
            inside = _between(spans, stop - OVERLAP_CHARS, stop)
            restart = spans[inside.start][0] if inside.start < inside.stop else stop - OVERLAP_CHARS
            next_ids, next_spans = self._window(text, restart, restart + WINDOW_CHARS)
            # Tokens near a window's edge may be artifacts of the cut.
            low, high = restart + OVERLAP_CHARS // 4, stop - OVERLAP_CHARS // 4
            ours, theirs = _between(spans, low, high), _between(next_spans, low, high)
            agree = ids[ours] and ids[ours] == next_ids[theirs] and spans[ours] == next_spans[theirs]
            if agree or stop - start >= widest:
                settled = _between(spans, seam, low)
                yield ids[settled], spans[settled]
                start, seam, stop = restart, low, restart + WINDOW_CHARS
                ids, spans = next_ids, next_spans
            else:
                stop += stop - start
                ids, spans = self._window(text, start, stop)
        rest = bisect_left(spans, (seam,))
        yield ids[rest:], spans[rest:]

    def _text_of(self, token_id: int) -> str | None:
        try:
            return self.token_bytes[token_id].decode()
        except UnicodeDecodeError:
            return None


def _between(spans: list[Span], low: int, high: int) -> slice:
    """The tokens that start in `low:high`."""
    return slice(bisect_left(spans, (low,)), bisect_left(spans, (high,)))


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the others as the letters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}
