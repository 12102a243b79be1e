"""The CPU kernels against the shared cases, on every instruction set that this machine has."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps, available_isas
from lockstep.kernels.testing.catalogue import BLOCKS, EXTENT, FLOATS, NIBBLES, QUANTIZED, all_cases
from lockstep.kernels.testing.matmul import RandomWeight
from lockstep.kernels.testing.rig import Rig, require_same_bits
from tests.kernels.cpu.integer_cases import INTEGER_CASES

CASES = [*all_cases(), *INTEGER_CASES]


def reserved(threads, isa=None):
    ops = CpuOps(threads, isa=isa)
    ops.reserve(EXTENT)
    return ops


@pytest.fixture(scope="module")
def backends():
    """Three threads divide most sizes unevenly."""
    by_isa = {isa: reserved(1, isa) for isa in available_isas()}
    return {**by_isa, "2 threads": reserved(2), "3 threads": reserved(3)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_right_and_the_same_on_every_instruction_set_and_thread_count(case, backends):
    (first, ops), *others = backends.items()
    expected = case.check(ops)
    for other, ops in others:
        for name, result in case.run(ops).items():
            require_same_bits(f"{other} instead of {first} ({name})", result, expected[name])


@pytest.mark.parametrize("storage", [*FLOATS, *QUANTIZED, *NIBBLES, *BLOCKS], ids=str)
def test_the_scratch_memory_holds_the_largest_product_of_its_extent(storage):
    """At this size a product needs more than any other op, so nothing else leaves it room."""
    rows, k, inputs, ops = 1024, 2, 1024, CpuOps()
    ops.reserve(replace(EXTENT, tokens=rows, features=inputs, num_experts=4, experts_per_token=k))
    rig = Rig(ops, torch.float32)
    weight, out = RandomWeight(rig, storage, 4, 8, inputs).pack(), rig.blank(rows, k, 8)
    ops.expert_matmul(rig.normal(rows, inputs), weight, rig.integers(4, rows, k), out, rig.live(rows))
    assert out.isfinite().all()
