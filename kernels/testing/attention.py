"""Cases for rope, the cache and attention. A block's layout is the backend's, so only attention reads it back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, ONE_AXIS, Axes, Heads, Scoring
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits

# A key that lands beside a rounding boundary may be stored one step away from the reference's.
CACHE_TOLERANCES = {
    torch.float32: 0.0,
    torch.int16: 1e-4,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
    torch.float8_e4m3fn: 2e-2,
    torch.float8_e5m2: 4e-2,
}


@dataclass(frozen=True)
class AttentionShape:
    heads: Heads
    cache_dtype: torch.dtype
    window: int | None = None
    qk_norm: bool = False
    rotary_dim: int | None = None  # None is the whole head
    interleaved: bool = False
    scale: float | None = None
    cap: float | None = None
    alibi: bool = False
    sinks: bool = False
    axes: int = 0  # of rope, if there are several
    pictures: bool = False  # a token sees to the end of the one that it is in

    def __str__(self) -> str:
        heads = self.heads
        shape = f"{heads.query}q{heads.kv}kv{heads.dim}" + (f"+{heads.offset}" if heads.offset else "")
        extras = [f"window{self.window}"] * bool(self.window) + ["normed"] * self.qk_norm
        extras += [name for name in ("interleaved", "scale", "cap", "alibi", "sinks") if getattr(self, name)]
        extras += [f"axes{self.axes}"] * bool(self.axes) + ["pictures"] * self.pictures
        extras += [f"rotary{self.rotary_dim}"] * (self.rotary_dim is not None)
        return "-".join([shape, str(self.cache_dtype).removeprefix("torch."), *extras])


class Scene:
    """Sequences with fixed projections, which steps of any shape store and attend to."""

    def __init__(self, rig: Rig, layer: AttentionShape, lengths: Sequence[int]) -> None:
        heads = layer.heads
        self.rig, self.layer, self.lengths = rig, layer, lengths
        self.qkv = [rig.normal(length, heads.query + 2 * heads.kv, heads.dim) for length in lengths]
        rotary_dim = heads.dim if layer.rotary_dim is None else layer.rotary_dim
        self.rotary = rotary_table(rig, max(lengths), rotary_dim) if rotary_dim else None
        slopes = rig.put(rig.normal(heads.query).abs() / 50) if layer.alibi else None
        self.scoring = Scoring(
            layer.scale, layer.cap, slopes, rig.put(rig.normal(heads.query) * 4) if layer.sinks else None
        )
        self.qk_norm = rig.put(1 + rig.normal(2, heads.dim) / 4) if layer.qk_norm else None
        self.ahead = [torch.zeros(length, dtype=torch.int32) for length in lengths]
        if layer.axes:
            self.of_pairs = rig.put(rig.integers(layer.axes, rotary_dim // 2))
            self.shifts = [rig.integers(n, n, layer.axes) - torch.arange(n)[:, None] for n in lengths]
        self.reset()

    def reset(self) -> None:
        """Empty the cache, and deal the blocks out anew."""
        self.pages = Pages(self.rig, self.lengths)
        self.cache = self.pages.cache(self.layer.heads, self.layer.cache_dtype)

    def keep_heads(self, start: int, stop: int) -> None:
        """Start again as a rank that holds these query heads."""
        heads = self.layer.heads
        kv = range(start // heads.group, (stop - 1) // heads.group + 1)
        kept = [*range(start, stop), *(heads.query + h for h in kv), *(heads.query + heads.kv + h for h in kv)]
        own = replace(heads, query=stop - start, kv=len(kv), offset=start % heads.group)
        self.layer, self.qkv = replace(self.layer, heads=own), [qkv[:, kept] for qkv in self.qkv]
        self.reset()

    def add_picture(self, sequence: int, start: int, stop: int) -> None:
        self.ahead[sequence][start:stop] = torch.arange(stop - start).flip(0)

    def axes(self, runs: Sequence[Run], padding: int = 0) -> Axes:
        return (
            Axes(self.rig.indices(_of_runs(self.shifts, runs), padding), self.of_pairs) if self.layer.axes else ONE_AXIS
        )

    def store(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        """Returns the rotated queries."""
        heads, batch = self.layer.heads, self.pages.batch(runs, padding)
        qkv = self.rig.matrix(_of_runs(self.qkv, runs).flatten(1), padding)
        self.rig.ops.rope_and_store(
            qkv,
            self.rotary,
            heads,
            batch,
            self.cache,
            self.qk_norm,
            1e-6,
            self.layer.interleaved,
            axes=self.axes(runs, padding),
        )
        if not bool((self.cache.data[self.pages.spare].view(torch.uint8) == 0xFF).all()):
            raise Mismatch("a block that no sequence owns was written")
        return qkv[:, : heads.query * heads.dim]

    def step(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        q = self.store(runs, padding)
        out, batch = self.rig.blank(*q.shape), self.pages.batch(runs, padding)
        ahead = self.rig.indices(_of_runs(self.ahead, runs), padding) if self.layer.pictures else None
        self.rig.ops.attention(q, self.layer.heads, batch, self.cache, out, self.layer.window, self.scoring, ahead)
        return out[: len(out) - padding]


def _of_runs(by_sequence: Sequence[Tensor], runs: Sequence[Run]) -> Tensor:
    return torch.cat([by_sequence[sequence][start:stop] for sequence, start, stop in runs])


def rotary_table(rig: Rig, positions: int, dim: int) -> Tensor:
    angles = torch.arange(positions)[:, None] * 1e4 ** (-torch.arange(0, dim, 2) / dim)
    return rig.put(torch.cat([angles.cos(), angles.sin()], dim=1))


def mixed_step(rig: Rig, layer: AttentionShape, context: int) -> Results:
    """A decode at a long context, a first token, a fresh prompt, drafts across a block's end, and a later chunk."""
    runs = [Run(0, context - 1, context), Run(1, 0, 1), Run(2, 0, 19), Run(3, 14, 18), Run(4, 16, 49)]
    scene = Scene(rig, layer, [run.stop for run in runs])
    scene.add_picture(2, 0, 19)
    scene.add_picture(4, 18, 45)
    queries = scene.store([Run(run.sequence, 0, run.start) for run in runs if run.start])
    return {"queries": queries, "attended": scene.step(runs, padding=3)}


def queries_alone(rig: Rig, layer: AttentionShape) -> Results:
    """A layer that reads another's cache turns its queries alike, and writes nothing."""
    scene, heads, runs = Scene(rig, layer, [9]), layer.heads, [Run(0, 0, 9)]
    q, batch = rig.matrix(scene.qkv[0][:, : heads.query].flatten(1)), scene.pages.batch(runs)
    rig.ops.rope_and_store(q, scene.rotary, heads, batch, scene.cache, scene.qk_norm, 1e-6, store=False)
    if not bool((scene.cache.data.view(torch.uint8) == 0xFF).all()):
        raise Mismatch("the cache was written")
    return {"queries": q}


def extreme_values(rig: Rig, layer: AttentionShape) -> Results:
    """A head of zeros has no scale to divide by. Keys and values near the ends of their range keep their precision."""
    heads, scene = layer.heads, Scene(rig, layer, [2, 19, 19])
    scene.qkv[0][0] = 0
    factor = 2.0**8 if torch.float16 in (rig.precision, layer.cache_dtype) else 2.0**105
    for qkv, each in zip(scene.qkv[1:], (factor, 1 / factor), strict=True):
        qkv[:, : heads.query] /= each
        qkv[:, heads.query :] *= each
        qkv.copy_(qkv.to(rig.precision))
    names = ("zeros", "large", "small")
    return {name: scene.step([Run(index, 0, scene.lengths[index])]) for index, name in enumerate(names)}


def equalized(rig: Rig, layer: AttentionShape) -> Results:
    """Channels of any sizes, with the equalizers that undo them, give the bits of plain ones."""
    heads, scene, runs = layer.heads, Scene(rig, replace(layer, rotary_dim=0), [37]), [Run(0, 0, 37)]
    plain = scene.step(runs)
    sizes = 2.0 ** (rig.integers(61, heads.kv, 2, heads.dim) - 30)
    by_query = sizes[(torch.arange(heads.query) + heads.offset) // heads.group]
    scene.qkv[0] *= torch.cat([1 / by_query[:, 0], sizes[:, 0], sizes[:, 1]])
    scene.cache = replace(scene.cache, equalizers=rig.put(1 / sizes))
    attended = scene.step(runs).cpu() / by_query[:, 1].flatten()
    require_same_bits("equalizing", attended, plain)
    return {"attended": attended}


def overflow(rig: Rig, layer: AttentionShape, context: int) -> Results:
    """A key or value out of range makes NaN of the rows that attend to it, and changes no bit of any other."""
    heads, scene, at = layer.heads, Scene(rig, layer, [context + 6]), context + 2
    largest = torch.finfo(rig.precision).max

    def attend() -> Tensor:
        scene.reset()
        scene.store([Run(0, 0, context)])
        return scene.step([Run(0, context, context + 6)]).unflatten(1, (heads.query, heads.dim)).cpu()

    sound, qkv = attend(), scene.qkv[0]
    spoiled = torch.zeros_like(sound, dtype=torch.bool)
    spoiled[at - context :][: layer.window, : heads.group - heads.offset] = True
    key, value = heads.query, heads.query + heads.kv
    # Rope turns a pair of the largest numbers into a larger one.
    for head, columns, number in ((key, slice(None), largest), (value, 1, -torch.inf), (value, -1, torch.nan)):
        scene.qkv[0] = qkv.clone()
        scene.qkv[0][at, head, columns] = number
        attended = attend()
        if not torch.equal(attended.isnan(), spoiled):
            raise Mismatch(f"{number} in the cache did not make NaN of exactly the rows that attend to it")
        require_same_bits(f"{number} in another slot", attended[~spoiled], sound[~spoiled])
    return {"attended": sound}


def by_chunks(rig: Rig, layer: AttentionShape, context: int, tail: int) -> Results:
    """The last `tail` positions give the same bits as one chunk, as several, as decodes, and beside neighbours."""
    scene, first = Scene(rig, layer, [context, 21, 260]), context - tail

    def restart() -> None:
        scene.reset()
        scene.store([Run(1, 0, 20), *[Run(0, 0, first)] * bool(first)])

    restart()
    whole = scene.step([Run(0, first, context)])
    restart()
    edges = [first, first + 1, first + 8, context - 6, context - 2, context - 1, context]
    pieces = [scene.step([Run(0, *edges[index : index + 2])], padding=index) for index in range(len(edges) - 1)]
    require_same_bits("chunking", torch.cat(pieces), whole)
    for neighbour in (Run(1, 20, 21), Run(2, 0, 260)):
        beside = scene.step([neighbour, Run(0, first, context)], padding=1)
        require_same_bits("a neighbour in the batch", beside[-tail:], whole)
    return {"attended": whole}


def pictures_by_chunks(rig: Rig, layer: AttentionShape, edge: int) -> Results:
    """Three pictures, of which a short one lies across `edge`, give the same bits whichever share a chunk."""
    first, context = edge - 9, edge + 90
    scene, pictures = Scene(rig, layer, [context]), [(edge - 2, edge + 2), (edge + 2, edge + 72), (edge + 75, context)]
    for picture in pictures:
        scene.add_picture(0, *picture)

    def attend(*cuts: int) -> Tensor:
        scene.reset()
        scene.store([Run(0, 0, first)])
        return torch.cat([scene.step([Run(0, *chunk)], padding=1) for chunk in pairwise((first, *cuts, context))])

    whole = attend()
    require_same_bits("chunking", attend(edge - 2, edge + 2, edge + 73, edge + 74), whole)
    return {"attended": whole}


def text_beside_a_tower(rig: Rig, layer: AttentionShape, context: int) -> Results:
    """Shifts of zero, and seeing nothing ahead, give the bits of a model that has neither."""
    scene, runs = Scene(rig, layer, [context]), [Run(0, context - 20, context)]
    scene.shifts[0].zero_()
    results = []
    for scene.layer in (layer, replace(layer, axes=0, pictures=False)):
        scene.reset()
        scene.store([Run(0, 0, context - 20)])
        results.append(scene.step(runs))
    require_same_bits("having a tower", *results)
    return {"attended": results[0]}


def shared_prefixes(rig: Rig, layer: AttentionShape) -> Results:
    """Sequences that start with the same blocks give together the bits that each gives alone."""
    # Each has so many tokens in common with the first. The third has none.
    common, ends = (0, 512, 0, 528, 256, 272, 512, 240, 512), (540, 530, 300, 531, 520, 275, 514, 258, 513)
    runs = [Run(index, end - count, end) for index, (end, count) in enumerate(zip(ends, cycle((1, 2, 1, 3))))]
    scene = Scene(rig, layer, ends)
    for table, tokens in zip(scene.pages.tables, common, strict=True):
        table[: tokens // BLOCK_TOKENS] = scene.pages.tables[0, : tokens // BLOCK_TOKENS]
    # One other block amid those that are shared.
    scene.pages.tables[6, 20] = scene.pages.tables[2, 0]
    for run, tokens in zip(runs, common, strict=True):
        if tokens < run.start:
            scene.store([Run(run.sequence, tokens, run.start)])
    alone = torch.cat([scene.step([run]) for run in runs])
    require_same_bits("sharing a prefix", scene.step(runs, padding=1), alone)
    return {"attended": alone}


def by_heads(rig: Rig, layer: AttentionShape, start: int, stop: int) -> Results:
    """A rank that holds query heads `start` to `stop` gives the bits of one that holds them all."""
    heads, runs = layer.heads, [Run(0, 0, 37), Run(1, 0, 1)]
    scene = Scene(rig, layer, [37, 1])
    whole = scene.step(runs)
    scene.keep_heads(start, stop)
    require_same_bits("splitting the heads", scene.step(runs), whole[:, start * heads.dim : stop * heads.dim])
    return {"attended": whole}
