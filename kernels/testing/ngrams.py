"""Cases for the ops that embed n-grams."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS
from lockstep.kernels.ops.ngrams import NgramTable
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.rig import Results, Rig, require_same_bits

BOUNDARY, LENGTH, PADDING = 2, 40, 2
HEADS_PER_LENGTH = 4


def random_table(rig: Rig, dtype: torch.dtype, longest: int, width: int) -> NgramTable:
    """Its parts are uneven, out of order and at odd addresses, and its hashes overflow."""
    sizes = torch.arange((longest - 1) * HEADS_PER_LENGTH) + 5
    rows, starts = rig.normal(int(sizes.sum()), width).to(dtype).view(torch.uint8), [0, 7, 8, 20]
    data, end = torch.zeros(rows.numel() + 16, dtype=torch.uint8), 0
    places: list[int] = []
    for part in reversed(rows.tensor_split(starts[1:])):
        places.insert(0, end + 1)
        data[places[0] : (end := places[0] + part.numel())] = part.flatten()
    multipliers = torch.randint(2**62, (longest,), generator=rig.generator)
    parts, heads = torch.tensor([*zip(starts, places, strict=True)]), torch.stack([sizes, sizes.cumsum(0) - sizes], 1)
    return NgramTable(data.view(dtype), torch.tensor([0.75]), parts, multipliers, heads)


def embedded(rig: Rig, dtype: torch.dtype, longest: int, width: int) -> Results:
    """One chunk, and then the same in several, beside another sequence and after a draft that was rejected."""
    table, pages = random_table(rig, dtype, longest, width), Pages(rig, [LENGTH, LENGTH])
    ids, cache = rig.integers(6, 2, LENGTH), rig.ops.empty((pages.num_blocks, BLOCK_TOKENS), torch.int32)

    def step(runs: Sequence[Run], ids: Tensor = ids) -> tuple[Tensor, Tensor]:
        own = torch.cat([ids[sequence, start:stop] for sequence, start, stop in runs])
        batch = replace(pages.batch(runs, PADDING), token_ids=rig.indices(own, PADDING))
        recent = rig.indices(torch.zeros(len(own), longest), PADDING)
        out = rig.blank(len(recent), len(table.heads) * width)
        rig.ops.recent_tokens(batch, cache, BOUNDARY, recent)
        rig.ops.embed_ngrams(recent, table, out, batch.num_tokens)
        return recent[: len(own)], out[: len(own)]

    recent, whole = step([Run(0, 0, LENGTH)])
    cache.fill_(-1)
    pieces = [step([Run(1, 0, 3), Run(0, 0, 1)])[1][3:], step([Run(0, 1, 17)])[1]]
    step([Run(0, 17, 20)], ids + 1)
    pieces.append(step([Run(0, 17, LENGTH), Run(1, 3, 4)])[1][:-1])
    require_same_bits("chunking", torch.cat(pieces), whole)
    return {"recent tokens": recent, "embedded": whole}
