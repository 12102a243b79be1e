"""Steps that no router planned: for warm-up, the self-test and tests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from lockstep.proto.sampling import Sampling, blocks_for
from lockstep.proto.shard_pb2 import Capacity, Step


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


def build_step(chunks: Sequence[SyntheticChunk], number: int = 0) -> Step:
    step = Step(
        number=number,
        token_ids=_pack(token for chunk in chunks for token in chunk.token_ids),
        starts=_pack(chunk.start for chunk in chunks),
        lengths=_pack(len(chunk.token_ids) for chunk in chunks),
        sampled_rows=_pack(chunk.sampled_rows for chunk in chunks),
        sampling=b"".join(chunk.sampling.record for chunk in chunks),
        blocks=b"".join(_pack(chunk.blocks[: blocks_for(chunk.start + len(chunk.token_ids))]) for chunk in chunks),
        state_sources=_pack(chunk.source for chunk in chunks),
        state_targets=_pack(
            chunk.saves.get(chunk.start + index + 1, 0) for chunk in chunks for index in range(len(chunk.token_ids))
        ),
    )
    step.window_blocks = step.blocks
    if any(chunk.adapter for chunk in chunks):
        step.adapters = _pack(chunk.adapter for chunk in chunks)
    if any(chunk.targets for chunk in chunks):
        step.targets = b"".join(
            _pack([*chunk.targets, *[-1] * (len(chunk.token_ids) - len(chunk.targets))]) for chunk in chunks
        )
    if any(chunk.masks for chunk in chunks):
        step.masked = _pack(bool(chunk.masks) for chunk in chunks)
        step.masks = b"".join(chunk.masks for chunk in chunks)
    if biases := [pair for chunk in chunks for pair in chunk.sampling.logit_bias]:
        step.bias_counts = _pack(len(chunk.sampling.logit_bias) for chunk in chunks)
        step.bias_ids = _pack(token for token, _ in biases)
        step.bias_values = np.array([value for _, value in biases], "<f4").tobytes()
    return step


def spread_chunks(tokens: int, capacity: Capacity, sequences: int | None = None) -> list[SyntheticChunk]:
    """Up to `tokens` tokens, dealt evenly to as many new sequences as may be. Their blocks may coincide."""
    count = min(sequences or capacity.max_step_sequences, capacity.max_step_sequences, tokens)
    lengths = [min((tokens + index) // count, capacity.max_total_tokens) for index in range(count)]
    blocks = cycle(common_blocks(capacity))
    return [SyntheticChunk([0] * length, list(islice(blocks, blocks_for(length)))) for length in lengths]


def common_blocks(capacity: Capacity) -> range:
    """The ids that every pool of blocks has."""
    return range(1, min(capacity.num_blocks, capacity.window_blocks or capacity.num_blocks))


def _pack(values: Iterable[int]) -> bytes:
    return np.fromiter(values, "<i4").tobytes()
