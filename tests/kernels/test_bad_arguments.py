"""A wrong shape is refused before any backend sees it, and on the CPU a wrong index never reaches memory."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.layouts import Axes, Heads, Matrix, Pooling, Runs, WeightFormat
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.attention import AttentionShape, Scene
from lockstep.kernels.testing.catalogue import EXTENT, GROUPED
from lockstep.kernels.testing.checked import CheckedOps
from lockstep.kernels.testing.matmul import Storage
from lockstep.kernels.testing.pages import Run
from lockstep.kernels.testing.replay import STEPS, ReplayedStep
from lockstep.kernels.testing.rig import Rig


def make_step(ops):
    ops.reserve(EXTENT)
    step = ReplayedStep(
        Rig(ops, torch.float32), AttentionShape(GROUPED, torch.int16), Storage(torch.int8), experts=True
    )
    step.load(STEPS[1])
    return step


@pytest.fixture(params=["checks on meta", "the CPU library alone"])
def step(request):
    if request.param == "checks on meta":
        return make_step(ReferenceOps("meta"))
    step = make_step(CpuOps())
    step.rig.ops = step.rig.ops.backend
    return step


MISSHAPEN = {
    "x": lambda x: x[:, 1:],
    "normed": lambda normed: normed.double(),
    "residual": lambda residual: residual.T.contiguous().T,
    "norm": lambda norm: norm[1:],
    "qkv": lambda qkv: qkv[:, 1:],
    "rotary": lambda rotary: rotary.repeat(1, 2),
    "attended": lambda attended: attended[:2],
    "cache": lambda cache: replace(cache, data=cache.data[:, :1].contiguous()),
    "layer": lambda layer: replace(layer, heads=replace(layer.heads, offset=1)),
    "expert_ids": lambda ids: ids.long(),
    "shares": lambda shares: shares[:, :1].contiguous(),
    "expert_weight": lambda weight: replace(weight, out_features=weight.out_features - 2),
    "activated": lambda activated: activated.transpose(0, 1).contiguous().transpose(0, 1),
    "logits": lambda logits: logits[:, 1:],
    "rows": lambda rows: replace(rows, records=rows.records[:, 1:].contiguous()),
    "choices": lambda choices: replace(choices, top_ids=choices.top_ids[:, 1:].contiguous()),
}


@pytest.mark.parametrize("name", MISSHAPEN)
def test_a_misshapen_argument_is_refused(step, name):
    step()
    setattr(step, name, MISSHAPEN[name](getattr(step, name)))
    with pytest.raises(ValueError):
        step()


@pytest.mark.parametrize("value", [-(2**31), 2**20])
@pytest.mark.parametrize(
    "field",
    [
        *(f"batch.{name}" for name in ("num_tokens", "num_sequences", "token_ids", "positions", "sequences")),
        *("batch.query_starts", "batch.block_tables", "batch.table_starts", "rows.count", "rows.tokens"),
    ],
)
def test_an_index_out_of_range_is_refused_and_leaves_the_backend_usable(field, value):
    step = make_step(CpuOps(threads=2))
    replay = step.rig.ops.capture(step)
    bundle, name = field.split(".")
    getattr(getattr(step, bundle), name).view(-1)[0] = value
    for run in (step, replay):
        with pytest.raises(ValueError):
            run()
    step.load(STEPS[0])
    replay()
    assert step.choices.logprobs[0].isfinite()


@pytest.mark.parametrize(
    ("starts", "count"), [([0, 2, 5], 2), ([0, 3, 2], 2), ([-1, 2, 4], 2), ([0, 2, 4], 3), ([0, 2, 4], -1)]
)
def test_runs_that_leave_their_rows_are_refused(starts, count):
    rig = Rig(ops := CpuOps(), torch.float32)
    ops.reserve(EXTENT)
    x, runs = rig.normal(4, 6), Runs(rig.indices(starts), rig.live(count))
    with pytest.raises(ValueError, match=r"live rows|out of order"):
        ops.bidirectional_attention(x, Heads(query=1, kv=1, dim=2, group=1), runs, rig.blank(4, 2))
    with pytest.raises(ValueError, match=r"live rows|out of order"):
        ops.pool(x, runs, Pooling.MEAN, rig.blank(2, 6))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_image_op_refuses_an_index_out_of_range(index):
    rig = Rig(ops := CpuOps(), torch.float32)
    x, out, live, wrong = rig.normal(4, 12), rig.blank(1, 12), rig.live(1), rig.indices([index])
    pixels, axes = torch.zeros(4, 5, 3, dtype=torch.uint8), rig.indices([0] * 6)
    for problem, call in [
        ("no such patch", lambda: ops.patchify(pixels, 2, rig.normal(3, 256), wrong, out, live)),
        ("out of range", lambda: ops.mix_rows(x, wrong[None], rig.normal(1, 1), out, live)),
        ("out of range", lambda: ops.place_rows(x, wrong, out, live)),
        ("beyond the rotary", lambda: ops.rope(out, 12, x, None, live, axes=Axes(wrong[None], axes))),
        ("no such axis", lambda: ops.rope(out, 12, x, None, live, axes=Axes(live[None], axes + index))),
    ]:
        with pytest.raises(ValueError, match=problem):
            call()


@pytest.mark.parametrize("ahead", [[0, 0, 1], [3, 2, 0], [2, 0, 0], [-1, 0, 0]])
def test_a_token_may_not_see_past_its_chunk_or_its_successor(ahead):
    rig = Rig(ops := CpuOps(), torch.float32)
    ops.reserve(EXTENT)
    scene = Scene(rig, AttentionShape(GROUPED, torch.int16, pictures=True), [3])
    scene.ahead[0][:] = torch.tensor(ahead)
    with pytest.raises(ValueError, match="past its chunk"):
        scene.step([Run(0, 0, 3)])


def test_an_expert_that_does_not_exist_is_refused():
    step = make_step(CpuOps())
    step.expert_ids[1, 1] = 4
    with pytest.raises(ValueError, match="expert"):
        step.rig.ops.expert_matmul(step.x, step.expert_weight, step.expert_ids, step.activated, step.batch.num_tokens)


@pytest.mark.parametrize(
    ("dtype", "scales", "block", "problem"),
    [
        (torch.int8, None, None, "have scales"),
        (torch.float16, torch.ones(4, 1), None, "have scales"),
        (torch.int8, torch.ones(4, 1), 16, r"not \(4, 2\)"),
        (torch.float64, None, None, "cannot be"),
    ],
)
def test_a_weight_must_come_with_the_scales_of_its_type(dtype, scales, block, problem):
    with pytest.raises(ValueError, match=problem):
        CheckedOps(ReferenceOps()).pack(Matrix.of(torch.zeros(4, 20, dtype=dtype), scales, block))


@pytest.mark.parametrize("ops", [CpuOps, lambda: CheckedOps(ReferenceOps())], ids=["the CPU library", "the checks"])
def test_a_row_must_hold_whole_blocks(ops):
    with pytest.raises(ValueError, match=r"misshapen|within a block"):
        ops().pack(Matrix(torch.zeros(4, 200, dtype=torch.uint8), WeightFormat.of_blocks(BlockType.Q4_K)))


def test_an_order_of_blocks_may_not_leave_the_row():
    format, order = WeightFormat.of_blocks(BlockType.Q8_0, reordered=True), torch.arange(1, 33, dtype=torch.int32)
    with pytest.raises(ValueError, match="out of range"):
        CpuOps().pack(Matrix(torch.zeros(4, 34, dtype=torch.uint8), format, order=order))
