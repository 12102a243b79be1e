"""Measures each input channel's weights, for the equalizers of `kernels/integer.py`.

Every rank and every CPU must find the same: rows come from whole modules, and sums run from one row to the next.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.integer import LEAST_PEAK, equalizers_of, relative_sizes
from lockstep.shard.weights.heads import HeadReader
from lockstep.shard.weights.modules import CHUNK_VALUES, ModuleReader
from lockstep.shard.weights.sources import MatrixSource, Rows

SAMPLE_RUNS, SAMPLE_ROWS = 4, 16  # of each module
RUN_ROWS = 1024  # asked for at once, where all rows are read
# A channel that looks smaller than this may have large weights outside the sample, which its equalizer would blow up.
LEAST_TRUSTED = 1 / 64
# In real models, channels with somewhat larger weights have larger activations too, and are better left as they are.
LARGEST_ORDINARY = 8


def measuring_bytes(matrix: MatrixSource) -> int:
    """The most that `find_equalizers` takes."""
    if not matrix.format.codes:
        return 0
    width, modules = matrix.stored_width, len({tuple(each.module for each in part.choices) for part in matrix.parts})
    turned = max(min(part.total, RUN_ROWS) * width + part.total if part.transposed else 0 for part in matrix.parts)
    kept = ((modules + 1) * SAMPLE_RUNS * SAMPLE_ROWS + (matrix.num_experts or 1)) * width
    return 4 * (turned + kept) + 16 * max(CHUNK_VALUES, width)


def find_equalizers(modules: ModuleReader | HeadReader, matrix: MatrixSource) -> Tensor:
    """[in], or [experts, in]: one expert's inner channels have nothing to do with another's."""
    found = torch.empty(matrix.num_experts or 1, len(matrix.columns))
    for expert, out in enumerate(found):
        out.copy_(equalizers_of(_channel_sizes(modules, matrix, expert))[matrix.columns.start : matrix.columns.stop])
    return found if matrix.num_experts else found[0]


def _channel_sizes(modules: ModuleReader | HeadReader, matrix: MatrixSource, expert: int) -> Tensor:
    found = ((part.module, modules.find(matrix, part, expert)[0]) for part in matrix.parts)
    parts = list({(asked, part.module): part for asked, part in found}.values())

    def magnitudes(part: Rows, starts: Iterable[int], count: int) -> Iterator[np.ndarray]:
        for start in starts:
            run = replace(part, taken=range(start, min(start + count, part.total)), fallbacks=())
            yield from (chunk.abs_().numpy() for chunk in modules.float_rows(matrix, run, expert))

    def sample(part: Rows) -> np.ndarray:
        starts = sorted({part.total * run // SAMPLE_RUNS for run in range(SAMPLE_RUNS)})
        return np.concatenate(list(magnitudes(part, starts, SAMPLE_ROWS)))

    samples = list(map(sample, parts))
    if matrix.format.codes == torch.int8:  # it has no range to spare for a weight that is larger than expected
        peaks = torch.from_numpy(np.max([each.max(0) for each in samples], axis=0))
        return relative_sizes(peaks).clamp(LEAST_TRUSTED, 1 / LEAST_TRUSTED)
    sizes = _root_mean_squares(samples, np.ones(matrix.stored_width, np.float32))
    # Huge channels would decide how large each row is taken to be, so they are discounted in a second look.
    discounts = sizes.clamp(min=1).reciprocal().numpy()
    if sizes.max() >= LARGEST_ORDINARY:
        sizes = _root_mean_squares(samples, discounts)
    if sizes.min() < LEAST_TRUSTED:
        chunks = (chunk for part in parts for chunk in magnitudes(part, range(0, part.total, RUN_ROWS), RUN_ROWS))
        sizes = _root_mean_squares(chunks, discounts)
    return sizes.where(sizes >= LARGEST_ORDINARY, sizes.clamp(max=1))


def _root_mean_squares(chunks: Iterable[np.ndarray], discounts: np.ndarray) -> Tensor:
    """Of each column, against the median one. Each row has its own scales, so each is divided by its peak first."""
    squares = np.zeros(len(discounts))
    for chunk in chunks:
        work = chunk * discounts
        np.multiply(chunk, 1 / work.max(1, keepdims=True, initial=LEAST_PEAK), out=work)
        squares += np.square(work, out=work).sum(0)
    return relative_sizes(torch.from_numpy(np.sqrt(squares)).float())
