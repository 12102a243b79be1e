"""The CPU kernels against the shared cases, on every instruction set that this machine has."""

import pytest

from lockstep.kernels.cpu.ops import CpuOps, available_isas
from lockstep.kernels.testing.catalogue import EXTENT, all_cases
from lockstep.kernels.testing.rig import require_same_bits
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
