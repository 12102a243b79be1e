"""The paged model's image tower, prompts with pictures for it, and what each of their tokens should be given."""

import hashlib
import zlib
from array import array

from lockstep.router.scheduling.units import Placement, Unit

STAGES = 5
PLACEHOLDER, LINE_BREAK = 0, 1  # which text has too
LAYOUTS = ("plain", "lines", "bidirectional", "grid")


def unit_of(colour, height, width):
    """It gives a row for each pixel."""
    pixels = bytes([colour]) * (height * width * 3)
    digest = hashlib.sha256(pixels + bytes([height, width])).digest()
    return Unit(pixels=pixels, height=height, width=width, rows=height * width, digest=digest)


def lay_out(parts, layout="plain"):
    """The tokens and the placements of a list of tokens and units."""
    prompt, placements = [], []
    for part in parts:
        if not isinstance(part, Unit):
            prompt.append(part)
            continue
        runs = []
        for length in [part.width] * part.height if layout == "lines" else [part.rows]:
            runs.append(range(len(prompt), len(prompt) + length))
            prompt += [PLACEHOLDER] * length + [LINE_BREAK] * (layout in ("lines", "bidirectional"))
        placements.append(Placement(part, tuple(runs), layout == "bidirectional", part.width * (layout == "grid")))
    return prompt, tuple(placements)


def stage(residual, number, weights):
    return zlib.crc32(bytes([number]), residual ^ weights)


def embedded(pixels, height, width):
    return zlib.crc32(pixels + bytes([height, width]))


def extra_of(row=0, lookahead=0, shifts=(0, 0, 0)):
    """One number for all that a token is given beside its id: 0 for text that no picture has shifted."""
    return row ^ zlib.crc32(array("i", [lookahead, *shifts])) ^ zlib.crc32(bytes(16))


def lone_shifts(length, pictures):
    positions, following = [], 0
    grids = {each.start: each.unit for each in pictures if each.grid_width}
    while len(positions) < length:
        height, width = (unit.height, unit.width) if (unit := grids.get(len(positions))) else (1, 1)
        positions += [(following, following + y, following + x) for y in range(height) for x in range(width)]
        following = max(positions[-1]) + 1
    return [tuple(axis - index for axis in position) for index, position in enumerate(positions)]


def lone_extras(length, pictures, weights):
    if not pictures:
        return [0] * length
    rows, lookaheads = {}, {}
    for each in pictures:
        residual = embedded(each.unit.pixels, each.unit.height, each.unit.width)
        for number in range(STAGES):
            residual = stage(residual, number, weights)
        for row, position in enumerate(position for run in each.runs for position in run):
            rows[position] = residual ^ row
            lookaheads[position] = (each.unit.rows - 1 - row) * each.bidirectional
    shifts = lone_shifts(length, pictures)
    return [extra_of(rows.get(index, 0), lookaheads.get(index, 0), shifts[index]) for index in range(length)]


class PagedTower:
    def __init__(self):
        self.rows = {0: 0}
        self._stage = self._residual = self._num_rows = self._adapter = 0

    def run(self, step, weights_with):
        """Runs the step's stages, and gives each of its tokens' `extra_of`."""
        for encode in step.encodes:
            assert encode.first_stage in (0, self._stage) and encode.first_stage < encode.stop_stage <= STAGES
            assert bool(encode.pixels) == (encode.first_stage == 0)
            if encode.pixels:
                self._residual = embedded(encode.pixels, encode.height, encode.width)
                self._num_rows, self._adapter = encode.height * encode.width, encode.adapter
            for number in range(encode.first_stage, encode.stop_stage):
                self._residual = stage(self._residual, number, weights_with(self._adapter))
            self._stage, ids = encode.stop_stage, array("i", encode.rows)
            assert len(set(ids) - {0}) == self._num_rows * (encode.stop_stage == STAGES)
            self.rows.update((each, self._residual ^ row) for row, each in enumerate(ids))
        fields = step.stored_rows, step.lookaheads, step.time_shifts, step.height_shifts, step.width_shifts
        if not any(fields):
            return [0] * (len(step.token_ids) // 4)
        columns = [array("i", field or bytes(len(step.token_ids))) for field in fields]
        left = [length - 1 - index for length in array("i", step.lengths) for index in range(length)]
        assert all(ahead <= most for ahead, most in zip(columns[1], left, strict=True)), "a chunk ends in a picture"
        return [extra_of(self.rows[row], ahead, shifts) for row, ahead, *shifts in zip(*columns, strict=True)]
