"""Whether a module that the config ties to another really is that one. A merged fine-tune may store its own head."""

import torch

from lockstep.shard.weights.checkpoint import PIECE_BYTES, WIDE_DTYPES, Checkpoint, Stored
from lockstep.shard.weights.readers import PACKED_SUFFIXES


def stored_apart(checkpoint: Checkpoint, module: str, tied_to: str) -> bool:
    """Whether the checkpoint holds both, with different values. transformers then leaves them untied."""
    original, copy = checkpoint.get(f"{tied_to}.weight"), checkpoint.get(f"{module}.weight")
    if not original:
        return False
    if not copy:
        return any(checkpoint.get(module + suffix) for suffix in PACKED_SUFFIXES)
    return not _equal(original, copy)


def _equal(one: Stored, other: Stored) -> bool:
    if len(one.shape) != 2 or one.shape != other.shape or {one.dtype_name, other.dtype_name} - WIDE_DTYPES.keys():
        return False
    rows, step = range(one.shape[0]), PIECE_BYTES // (4 * one.shape[1] + 1) + 1
    pairs = zip(one.chunks(rows, step), other.chunks(rows, step), strict=True)
    return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pairs)
