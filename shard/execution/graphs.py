"""The sizes that a GPU's steps are padded to, and which of them are captured as CUDA graphs."""

from collections.abc import Collection, Iterable

from lockstep.shard.execution.inputs import StepShape


def step_sizes(shape: StepShape) -> set[int]:
    """Token counts. Kernels skip padding rows, so a size decides only their tiles and what the ranks gather."""
    powers = [1 << exponent for exponent in range(shape.tokens.bit_length() + 1)]
    return {min(size, shape.tokens) for size in (*powers, *(size * 3 // 2 for size in powers if size >= 64))}


def graph_sizes(batch_sizes: Iterable[int] | None, speculate: int, shape: StepShape) -> set[int]:
    """Every step, unless --cuda-graphs lists batch sizes: then those, without drafts and with all of them."""
    if batch_sizes is None:
        return step_sizes(shape)
    sequences = {min(size, shape.sequences) for size in batch_sizes if size > 0}
    return {min(size * rows, shape.tokens) for size in sequences for rows in (1, 1 + speculate)}


def captured_passes(graphs: Collection[int], shape: StepShape) -> range:
    """The first rows of the head's further passes that have graphs of their own: those that sampled rows can reach."""
    return range(shape.logit_rows, min(shape.sampled_rows, max(graphs, default=0)), shape.logit_rows)


def count_graphs(batch_sizes: Iterable[int] | None, speculate: int, shape: StepShape) -> int:
    graphs = graph_sizes(batch_sizes, speculate, shape)
    return (len(graphs) + len(captured_passes(graphs, shape))) * (2 if shape.adapter_slots else 1)
