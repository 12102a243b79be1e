"""Cases for the ops on several residual streams."""

import torch

from lockstep.kernels.layouts import Norm, NormKind
from lockstep.kernels.testing.matmul import RandomWeight, Storage
from lockstep.kernels.testing.rig import Results, Rig, require_same_bits

ROWS, PADDING = 3, 2


def connected(rig: Rig, count: int, width: int) -> Results:
    """The streams start, gain a gated row, are blended, and are offered a value."""
    ops, live, wide = rig.ops, rig.live(ROWS), count * width

    def random(columns: int) -> torch.Tensor:
        return rig.matrix(rig.normal(ROWS, columns), PADDING)

    norm = Norm(NormKind.RMS, 1e-6, rig.put(rig.normal(wide)))
    streams = rig.blank(ROWS + PADDING, wide, dtype=torch.float32)
    normed, offered, blended = (rig.blank(len(streams), columns) for columns in (wide, wide, width))
    ops.add_to_streams(random(width), None, streams, norm, normed, live)
    ops.add_to_streams(random(width), random(count), streams, norm, normed, live)
    ops.blend_streams(normed, random(wide), blended, live)
    keys = random(wide)
    keys[0] = 0
    ops.offer_to_streams(random(wide), keys, random(width), offered, live)
    results = {"streams": streams, "normed": normed, "blended": blended, "offered": offered}
    return {name: result[:ROWS] for name, result in results.items()}


def squeezed(rig: Rig, counts: tuple[int, ...], rank: int, outputs: int, inputs: int) -> Results:
    """The last rows give the same bits however many come before them, and with an addend of zeros."""
    weight, x = RandomWeight(rig, Storage(rig.precision), outputs, inputs).pack(), rig.normal(max(counts), inputs)

    def squeeze(count: int, addend: torch.Tensor | None = None) -> torch.Tensor:
        out, added = rig.blank(count + PADDING, outputs), None if addend is None else rig.matrix(addend, PADDING)
        rig.ops.squeeze_streams(rig.matrix(x[-count:], PADDING), weight, rank, out, rig.live(count), added)
        return out[:count]

    whole, (least, *others, _) = squeeze(len(x)), sorted(counts)
    for count in others:
        require_same_bits(f"squeezing {count} rows instead of {len(x)}", squeeze(count), whole[-count:])
    require_same_bits("adding zeros to few rows", squeeze(least, torch.zeros(least, outputs)), whole[-least:])
    return {"squeezed": whole, "plus an addend": squeeze(least, rig.normal(least, outputs))}
