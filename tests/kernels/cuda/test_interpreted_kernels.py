"""The Triton kernels against the shared cases. The interpreter checks indexing and order, not a card's rounding."""

import pytest
import torch

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.cuda.sizes import packed_bytes
from lockstep.kernels.layouts import WeightFormat
from lockstep.kernels.testing.catalogue import all_cases
from tests.support.workers import worker

pytestmark = pytest.mark.triton


def cases(dtype, capability, only=("",)):
    half = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
    return [
        pytest.param(case.name, dtype, capability, id=f"{dtype}, sm_{capability[0]}{capability[1]}, {case.name}")
        for case in all_cases(half)
        if any(word in case.name for word in only)
    ]


@pytest.fixture(scope="module")
def submit():
    with worker() as submit:
        yield submit


@pytest.mark.parametrize(
    ("name", "dtype", "capability"),
    [
        *cases(torch.bfloat16, (9, 0)),
        *cases(torch.float16, (8, 0), only=("product(float8", "float8_e4m3fn, 150", "extreme_values", "replayed")),
        *cases(torch.float16, (8, 0), only=("overflow",)),
        # float32 has tiles of its own, and a tolerance that lets no small slip through.
        *cases(torch.float32, (9, 0), only=("product(", "float32, 150", "window21", "norm(", "activation", "routing")),
        *cases(torch.float32, (9, 0), only=("attended(2q2kv72", "pooled(5")),
    ],
)
def test_case(submit, name, dtype, capability):
    submit("tests.support.interpreter:check_case", name, dtype, capability).result()


@pytest.mark.parametrize(("dtype", "mantissa_bits"), [(torch.float8_e4m3fn, 3), (torch.float8_e5m2, 2)])
def test_fp8_rounds_as_torch_does_at_and_beside_every_value_and_midpoint(submit, dtype, mantissa_bits):
    exact = torch.arange(128, dtype=torch.uint8).view(dtype).float().nan_to_num(1, 1)
    points = torch.cat([exact, (exact + exact.roll(1)) / 2])
    values = torch.cat([points, points.nextafter(points * 2), points.nextafter(points / 2), -points - 1e-30])
    expected = values.to(dtype)
    codes, widened = submit("tests.support.interpreter:recode", values.tolist(), mantissa_bits).result()
    assert codes == expected.view(torch.uint8).tolist()
    if dtype == torch.float8_e4m3fn:
        assert widened == expected.float().tolist()


@pytest.mark.parametrize("type", BlockType, ids=lambda type: type.name)
def test_blocks_keep_their_values_and_about_their_size(submit, type):
    dtype, capability = [(torch.float32, (9, 0)), (torch.float16, (8, 0)), (torch.bfloat16, (9, 0))][type % 3]
    taken, planned = submit("tests.support.interpreter:check_block_values", type, dtype, capability).result()
    assert taken == planned
    format = WeightFormat.of_blocks(type)
    assert packed_bytes(4096, 4096, format) < 1.1 * 4096 * format.row_length(4096)


def test_offsets_past_32_bits(submit):
    submit("tests.support.interpreter:check_large_offsets").result()


def test_attention_takes_a_partial_sum_for_each_live_split_while_there_is_room():
    with worker() as submit:
        assert submit("tests.support.interpreter:check_full_partials").result() == [8, 4]
