"""Writes the images' placeholders into a prompt, and finds them again among its ids."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.images.processor import ImageProcessor
from lockstep.router.errors import InvalidRequest
from lockstep.router.images.prepared import Prepared
from lockstep.router.scheduling.units import Placement
from lockstep.router.text.control import MARK, ControlTokens, Prompt
from lockstep.router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Expanded:
    prompt: Prompt
    images: Sequence[Prepared]
    spans: Sequence[range]  # of each image's tokens, in the prompt's characters


class Expander:
    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer, control: ControlTokens) -> None:
        self._processor, self._tokenizer, self._control = processor, tokenizer, control
        self._ours = {processor.marker_id, processor.placeholder_id}
        for token_id in self._ours:
            if tokenizer.spelling(token_id) not in control.spellings:
                raise StartupError(
                    f"the model's config gives images the token id {token_id}, which is no special token of its "
                    "tokenizer; download the model again, or serve its text with --no-images"
                )
        self.marker = tokenizer.added_tokens[processor.marker_id]
        self._before, self._after = self._marked(processor.before), self._marked(processor.after)
        self.written = self._before + MARK + self.marker + self._after  # an image, as a template writes one

    def expand(self, text: str, placed: Sequence[tuple[int, Prepared | None]], most_tokens: int | None) -> Expanded:
        """An image that is None is left out. Past `most_tokens`, a raw prompt's control tokens are not looked for."""
        is_chat = isinstance(text, Prompt)
        offsets = [offset for offset, _ in placed]
        starts = deque(text.starts if isinstance(text, Prompt) else self._spelt_controls(text, offsets, most_tokens))
        parts, images, spans, position, size = [], [], [], 0, 0
        for offset, image in [*placed, (len(text), None)]:
            size += offset - position
            while starts and starts[0] < offset:
                parts += [text[position : starts[0]], MARK]
                position = starts.popleft()
            parts.append(text[position:offset])
            position = offset
            if is_chat and starts:  # the marker
                position = starts.popleft() + len(self.marker)
            if image:
                tokens = self._marked(image.layout.tokens)
                parts.append(tokens := tokens if is_chat else self._before + tokens + self._after)
                images.append(image)
                spans.append(range(size, size := size + len(tokens) - tokens.count(MARK)))
        return Expanded(self._control.extended(Prompt(""), "".join(parts)), images, spans)

    def whole_images(self, expanded: Expanded, most: int, keep_first: bool) -> int:
        """How many tokens to keep, up to `most`, so that the cut falls in no image."""
        starts = (start for _, (start, _) in self._tokenizer.spans(expanded.prompt))
        # Each has one token more than is kept.
        kept = list(islice(starts, most + 1)) if keep_first else list(deque(starts, most + 1))[::-1]
        if len(kept) <= most:
            return most
        dropped = kept.pop()
        broken = next((span for span in expanded.spans if dropped in span), range(0))
        return sum(start not in broken for start in kept)

    def placements(self, ids: Sequence[int], images: Sequence[Prepared], keep_first: bool) -> tuple[Placement, ...]:
        """`ids` may have lost whole images at one end."""
        placeholder = self._processor.placeholder_id
        positions = [position for position, token_id in enumerate(ids) if token_id == placeholder]
        kept, rows = deque(images), sum(image.rows for image in images)
        while rows > len(positions):
            rows -= (kept.pop() if keep_first else kept.popleft()).rows
        if rows != len(positions):
            raise InvalidRequest("the prompt has image tokens that belong to no image; check the chat template")
        rest = iter(positions)
        return tuple(
            Placement(
                unit, _runs(islice(rest, unit.rows)), self._processor.bidirectional, cut.grid[1] if cut.grid else 0
            )
            for image in kept
            for unit, cut in zip(image.units, image.layout.units, strict=True)
        )

    def _marked(self, tokens: Iterable[int | str]) -> str:
        added, control = self._tokenizer.added_tokens, self._control
        marked = {each: control.mark(added[each] if isinstance(each, int) else each) for each in set(tokens)}
        return "".join(map(marked.__getitem__, tokens))

    def _spelt_controls(self, text: str, offsets: Sequence[int], most_tokens: int | None) -> Iterator[int]:
        """A raw prompt has every control token that it spells, but for those that only an image may bring."""
        added = self._tokenizer.added_tokens
        between = pairwise([0, *offsets, len(text)])
        tokens = ((base, token) for base, end in between for token in self._tokenizer.spans(text[base:end]))
        for base, (token_id, (start, stop)) in islice(tokens, most_tokens):
            is_control = token_id not in self._ours and added.get(token_id) in self._control.spellings
            if is_control and (found := text.find(added[token_id], base + start, base + stop)) >= 0:
                yield found


def _runs(positions: Iterable[int]) -> tuple[range, ...]:
    runs: list[range] = []
    for position in positions:
        start = runs.pop().start if runs and runs[-1].stop == position else position
        runs.append(range(start, position + 1))
    return tuple(runs)
