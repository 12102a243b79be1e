"""Steps that no router planned: for warm-up, the self-test and tests."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from lockstep.proto.sampling import Sampling, blocks_for
from lockstep.proto.shard_pb2 import Capacity, Encode, Step
from lockstep.proto.steps import pack_step
from lockstep.shard.execution.inputs import SHIFTS
from lockstep.shard.model.vision.tower import TowerSpec


@dataclass(frozen=True)
class SyntheticChunk:
    """A run of one sequence's tokens, as `shard.proto` describes it."""

    token_ids: Sequence[int]
    blocks: Sequence[int]  # the sequence's whole table, in the window's pool too; the step takes what it needs
    start: int = 0
    sampled_rows: int = 1
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    targets: Sequence[int] = ()  # for the first tokens; the others are not scored
    masks: bytes = b""  # one for each sampled row, or none
    adapter: int = 0
    source: int = 0  # the slot of the recurrent state before it
    saves: Mapping[int, int] = field(default_factory=dict)  # slots for the state, by the number of tokens before it
    token_types: Sequence[int] = ()  # for the first tokens; the others have type 0
    skipped_rows: int = 0
    # Of images, each for all of its tokens or for none.
    stored_rows: Sequence[int] = ()
    lookaheads: Sequence[int] = ()
    shifts: Sequence[Sequence[int]] = ()


def build_step(chunks: Sequence[SyntheticChunk], number: int = 0, encodes: Sequence[Encode] = ()) -> Step:
    tokens = [(chunk, index) for chunk in chunks for index in range(len(chunk.token_ids))]
    blocks = [block for chunk in chunks for block in chunk.blocks[: blocks_for(chunk.start + len(chunk.token_ids))]]
    columns = {
        "starts": [chunk.start for chunk in chunks],
        "lengths": [len(chunk.token_ids) for chunk in chunks],
        "sampled_rows": [chunk.sampled_rows for chunk in chunks],
        "token_ids": [chunk.token_ids[index] for chunk, index in tokens],
        "blocks": blocks,
        "window_blocks": blocks,
        "targets": [chunk.targets[index] if index < len(chunk.targets) else -1 for chunk, index in tokens],
        "masked": [bool(chunk.masks) for chunk in chunks],
        "masks": b"".join(chunk.masks for chunk in chunks),
        "state_sources": [chunk.source for chunk in chunks],
        "state_targets": [chunk.saves.get(chunk.start + index + 1, 0) for chunk, index in tokens],
        "adapters": [chunk.adapter for chunk in chunks],
        "token_types": [chunk.token_types[index] if index < len(chunk.token_types) else 0 for chunk, index in tokens],
        "skipped_rows": [chunk.skipped_rows for chunk in chunks],
        "stored_rows": [chunk.stored_rows[index] if chunk.stored_rows else 0 for chunk, index in tokens],
        "lookaheads": [chunk.lookaheads[index] if chunk.lookaheads else 0 for chunk, index in tokens],
    }
    for axis, name in enumerate(SHIFTS):
        columns[name] = [chunk.shifts[index][axis] if chunk.shifts else 0 for chunk, index in tokens]
    step = pack_step(number, [chunk.sampling for chunk in chunks], columns)
    step.encodes.extend(encodes)
    return step


def square_unit(spec: TowerSpec, patches: int, stages: range) -> Encode:
    """Stripes, of at most that many patches but at least one row. Its rows go to the start of the store."""
    squares = max(math.isqrt(min(patches, spec.processor.max_patches)) // spec.merge, 1)
    side = squares * spec.merge * spec.processor.patch
    return Encode(
        first_stage=stages.start,
        stop_stage=stages.stop,
        height=side,
        width=side,
        pixels=(np.arange(3 * side * side) % 251).astype(np.uint8).tobytes(),
        rows=np.arange(1, 1 + squares**2, dtype=np.int32).tobytes(),
    )


def spread_chunks(tokens: int, capacity: Capacity, sequences: int | None = None) -> list[SyntheticChunk]:
    """Up to `tokens` tokens, dealt evenly to as many new sequences as may be. Their blocks may coincide."""
    count = min(sequences or capacity.max_step_sequences, capacity.max_step_sequences, tokens)
    lengths = [min((tokens + index) // count, capacity.max_total_tokens) for index in range(count)]
    blocks = cycle(common_blocks(capacity))
    return [SyntheticChunk([0] * length, list(islice(blocks, blocks_for(length)))) for length in lengths]


def common_blocks(capacity: Capacity) -> range:
    """The ids that every pool of blocks has."""
    return range(1, min(capacity.num_blocks, capacity.window_blocks or capacity.num_blocks))
