"""The GPU's self-test, run on the CPU's kernels: it passes sound ones and refuses each kind of fault."""

import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.testing.rig import Mismatch
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits
from lockstep.shard import self_test as checks
from tests.shard import harness
from tests.shard.card import Card
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("experts"), "mixtral", vocab_size=300)


def self_test(model, limits=harness.LIMITS, spoil=lambda card: None):
    card = Card()
    loaded = harness.Loaded(harness.settings_for(model, limits=limits), card)
    runner = loaded.runner()
    checks.run(loaded.planner, runner, None, spoil(card) or CpuOps())


def last_bit_follows_the_batch(card):
    sample = card.ops.sample

    def spoiled(logits, rows, *rest):
        card.ops.queue.append(lambda: logits.mul_(1 + 1e-6 * (int(rows.count) > 1)))
        sample(logits, rows, *rest)

    card.ops.sample = spoiled


def overflows(card):
    sample = card.ops.sample

    def spoiled(*arguments):
        sample(*arguments)
        card.ops.queue.append(lambda: arguments[-1].logprobs.fill_(torch.nan))

    card.ops.sample = spoiled


def wrong_norm(card):
    ops = CpuOps()
    ops.add_norm = lambda x, residual, norm, out, *options: out.fill_(0)
    return ops


@pytest.mark.parametrize("limits", [harness.LIMITS, BatchLimits(max_total_tokens=4, max_batch_total_tokens=4)])
def test_sound_kernels_pass_whatever_the_limits(model, limits, caplog):
    with caplog.at_level("INFO"):
        self_test(model, limits)
    assert "passed its self-test" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (last_bit_follows_the_batch, "the model: a neighbour in the batch changed"),
        (overflows, "not finite"),
        (wrong_norm, "norm.*differs from the reference"),
    ],
)
def test_a_fault_stops_the_launch(model, spoil, problem):
    with pytest.raises(StartupError, match=f"{problem}.*make gpu-check"):
        self_test(model, spoil=spoil)


def test_a_gather_that_brings_nothing_is_caught():
    with pytest.raises(Mismatch, match="between ranks"):
        checks.check_gather(lambda *_: None, CpuOps(), rank=1, world_size=2)
