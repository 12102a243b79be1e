"""Steps that no router planned: for warm-up, the self-test and tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from lockstep.proto.sampling import Sampling, blocks_for
from lockstep.proto.shard_pb2 import Capacity, Step
from lockstep.proto.steps import pack_step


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


def build_step(chunks: Sequence[SyntheticChunk], number: int = 0) -> Step:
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
    }
    return pack_step(number, [chunk.sampling for chunk in chunks], columns)


def spread_chunks(tokens: int, capacity: Capacity, sequences: int | None = None) -> list[SyntheticChunk]:
    """Up to `tokens` tokens, dealt evenly to as many new sequences as may be. Their blocks may coincide."""
    count = min(sequences or capacity.max_step_sequences, capacity.max_step_sequences, tokens)
    lengths = [min((tokens + index) // count, capacity.max_total_tokens) for index in range(count)]
    blocks = cycle(common_blocks(capacity))
    return [SyntheticChunk([0] * length, list(islice(blocks, blocks_for(length)))) for length in lengths]


def common_blocks(capacity: Capacity) -> range:
    """The ids that every pool of blocks has."""
    return range(1, min(capacity.num_blocks, capacity.window_blocks or capacity.num_blocks))
