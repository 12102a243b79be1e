"""Cases for latent attention. A block's layout is the backend's, so only attention reads it back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.kernels.latent import LatentCache, LatentHeads
from lockstep.kernels.layouts import BLOCK_TOKENS, KV_CODES
from lockstep.kernels.testing.attention import CACHE_TOLERANCES, rotary_table
from lockstep.kernels.testing.encoders import INTEGER_TOLERANCE
from lockstep.kernels.testing.matmul import RandomWeight, Storage
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits


@dataclass(frozen=True)
class LatentShape:
    heads: LatentHeads
    cache_dtype: torch.dtype
    interleaved: bool = False

    @property
    def tolerance(self) -> float:
        return INTEGER_TOLERANCE if self.cache_dtype == torch.int16 else CACHE_TOLERANCES[self.cache_dtype]

    def __str__(self) -> str:
        shape = f"{self.heads.query}q-latent{self.heads.latent}+{self.heads.rope}"
        return f"{shape}-{str(self.cache_dtype).removeprefix('torch.')}" + "-interleaved" * self.interleaved


class LatentScene:
    """Sequences with fixed projections, which steps of any shape store and attend to."""

    def __init__(self, rig: Rig, layer: LatentShape, lengths: Sequence[int]) -> None:
        heads = layer.heads
        self.rig, self.layer, self.lengths = rig, layer, lengths
        self.q = [rig.normal(length, heads.query, heads.dim) for length in lengths]
        self.absorbed = [rig.normal(length, heads.query, heads.latent) for length in lengths]
        self.kv = [rig.normal(length, heads.row) * 4 for length in lengths]
        self.gains, self.rotary = rig.put(1 + rig.normal(heads.latent) / 4), rotary_table(rig, max(lengths), heads.rope)
        self.reset()

    def reset(self) -> None:
        """Empty the cache, and deal the blocks out anew."""
        self.pages = Pages(self.rig, self.lengths)
        ops, blocks, dtype = self.rig.ops, self.pages.num_blocks, self.layer.cache_dtype
        data = ops.empty((blocks, BLOCK_TOKENS * self.layer.heads.row), dtype)
        data.view(torch.uint8).fill_(0xFF)  # NaN in every float type
        scales = ops.empty((blocks, 2, BLOCK_TOKENS), torch.float32).fill_(torch.nan) if dtype in KV_CODES else None
        self.cache = LatentCache(data, scales)

    def store(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        """Returns the rotated queries."""
        layer, batch = self.layer, self.pages.batch(runs, padding)
        q, kv = self._rows(self.q, runs, padding), self._rows(self.kv, runs, padding)
        self.rig.ops.store_latent(
            q, kv, self.gains, 1e-6, self.rotary, layer.heads, batch, self.cache, layer.interleaved
        )
        if not bool((self.cache.data[self.pages.spare].view(torch.uint8) == 0xFF).all()):
            raise Mismatch("a block that no sequence owns was written")
        return q

    def step(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        heads, q, absorbed = self.layer.heads, self.store(runs, padding), self._rows(self.absorbed, runs, padding)
        out, batch = self.rig.blank(*absorbed.shape), self.pages.batch(runs, padding)
        self.rig.ops.latent_attention(absorbed, q, heads, batch, self.cache, out, heads.row**-0.5 / 2)
        return out[: len(out) - padding]

    def _rows(self, by_sequence: Sequence[Tensor], runs: Sequence[Run], padding: int) -> Tensor:
        rows = torch.cat([by_sequence[sequence][start:stop] for sequence, start, stop in runs])
        return self.rig.matrix(rows.flatten(1), padding)


def mixed_step(rig: Rig, layer: LatentShape, context: int) -> Results:
    """A decode at a long context, a first token, a fresh prompt, drafts across a block's end, and a later chunk."""
    runs = [Run(0, context - 1, context), Run(1, 0, 1), Run(2, 0, 19), Run(3, 14, 18), Run(4, 58, 69)]
    scene = LatentScene(rig, layer, [run.stop for run in runs])
    queries = scene.store([Run(run.sequence, 0, run.start) for run in runs if run.start])
    attended = scene.step(runs, padding=3)
    return {"queries": queries, "decoded": attended[:1], "attended": attended[1:]}


def extreme_rows(rig: Rig, layer: LatentShape) -> Results:
    """Zeros have no scale to divide by. Rows and queries that are all alike give the largest sums of codes."""
    scene = LatentScene(rig, layer, [2, 66, 66])
    scene.gains.fill_(1)
    scene.kv[0][0] = scene.absorbed[0][1] = scene.q[0][1] = 0
    scene.kv[1][:] = scene.absorbed[1][:] = scene.q[1][:] = 1
    scene.kv[2][:] = 0
    scene.kv[2][:, 3] = 1
    scene.store([Run(1, 0, 63), Run(2, 0, 63)])
    runs = {"zeros": Run(0, 0, 2), "level": Run(1, 63, 66), "one channel": Run(2, 63, 66)}
    return {name: scene.step([run]) for name, run in runs.items()}


def equalized_rope(rig: Rig, layer: LatentShape) -> Results:
    """Pairs of any sizes, with the equalizers that undo them, give the bits of plain ones."""
    heads, scene, runs = layer.heads, LatentScene(rig, replace(layer, interleaved=False), [19]), [Run(0, 0, 19)]
    plain = scene.step(runs)
    sizes = 2.0 ** (rig.integers(61, heads.rope // 2) - 30).repeat(2)
    scene.q[0][..., heads.plain :] /= sizes
    scene.kv[0][:, heads.latent :] *= sizes
    scene.cache = replace(scene.cache, equalizers=rig.put(1 / sizes))
    require_same_bits("equalizing", attended := scene.step(runs), plain)
    return {"attended": attended}


def spoiled_row(rig: Rig, layer: LatentShape, context: int) -> Results:
    """A row out of range makes NaN of the tokens that attend to it, and changes no bit of any other."""
    scene, largest = LatentScene(rig, layer, [context + 5]), torch.finfo(rig.precision).max

    def attend() -> Tensor:
        scene.reset()
        scene.store([Run(0, 0, context)])
        return scene.step([Run(0, context, context + 5)]).cpu()

    sound, kv = attend(), scene.kv[0]
    # Rope turns a pair of the largest numbers into a larger one.
    for columns, number in ((slice(layer.heads.latent, None), largest), (1, -torch.inf), (-1, torch.nan)):
        scene.kv[0] = kv.clone()
        scene.kv[0][context + 2, columns] = number
        attended = attend()
        if not attended[2:].isnan().all():
            raise Mismatch(f"{number} in the cache did not make NaN of the rows that attend to it")
        require_same_bits(f"{number} in a later slot", attended[:2], sound[:2])
    return {"attended": sound}


def latent_by_chunks(rig: Rig, layer: LatentShape, context: int, tail: int) -> Results:
    """The last `tail` positions give the same bits in a long chunk, in short ones, as decodes, and beside another."""
    scene, first = LatentScene(rig, layer, [context, 21]), context - tail
    scene.store([Run(1, 0, 20), Run(0, 0, first)])
    edges = [first, first + 1, first + 8, context - 2, context - 1, context]
    pieces = torch.cat([scene.step([Run(0, *chunk)], padding=index) for index, chunk in enumerate(pairwise(edges))])
    for start in (first, max(context - 260, 0)):
        whole = scene.step([Run(1, 20, 21), Run(0, start, context)], padding=1)
        require_same_bits(f"a chunk of {context - start} tokens", whole[-tail:], pieces)
    return {"attended": pieces}


def latent_by_heads(rig: Rig, layer: LatentShape, start: int, stop: int) -> Results:
    """A rank that holds query heads `start` to `stop` gives the bits of one that holds them all."""
    heads, runs = layer.heads, [Run(0, 0, 9), Run(1, 0, 1)]
    scene = LatentScene(rig, layer, [9, 1])
    whole = scene.step(runs)

    scene.layer = replace(layer, heads=replace(heads, query=stop - start))
    scene.q, scene.absorbed = ([each[:, start:stop] for each in rows] for rows in (scene.q, scene.absorbed))
    scene.reset()
    require_same_bits("splitting the heads", scene.step(runs), whole[:, start * heads.latent : stop * heads.latent])
    return {"attended": whole}


def head_product(rig: Rig, storage: Storage, rows: int, heads: int, outputs: int, inputs: int, unused: int) -> Results:
    """Each head has `unused` more dimensions, which are NaN. Then the last token alone."""
    inputs = storage.whole(inputs)
    weight, x = RandomWeight(rig, storage, heads, outputs, inputs).pack(), rig.normal(rows, heads, inputs + unused)
    x[..., inputs:] = torch.nan
    out, alone = rig.blank(rows + 2, heads * outputs), rig.blank(1, heads * outputs)
    rig.ops.head_matmul(rig.matrix(x.flatten(1), padding=2), weight, out, rig.live(rows))
    rig.ops.head_matmul(rig.matrix(x[-1:].flatten(1)), weight, alone, rig.live(1))
    require_same_bits("running one token", alone[0], out[rows - 1])
    return {"product": out[:rows]}
