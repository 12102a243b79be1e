"""Formulas that several of the reference's files use."""

from itertools import pairwise

from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, Batch, Runs


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


def slots_of(batch: Batch, sequences: Tensor | int, positions: Tensor) -> tuple[Tensor, Tensor]:
    return batch.block_tables[batch.table_starts[sequences] + positions // BLOCK_TOKENS], positions % BLOCK_TOKENS


def own_slots(batch: Batch) -> tuple[Tensor, Tensor]:
    n = int(batch.num_tokens)
    return slots_of(batch, batch.sequences[:n], batch.positions[:n])


def bounds_of(runs: Runs) -> list[tuple[int, int]]:
    return list(pairwise(runs.starts[: int(runs.count) + 1].tolist()))
