"""A step that only drafts: how sure the drafter is, and when it stops."""

import math
from array import array

import pytest
import torch

from lockstep.kernels import reference, sampling
from lockstep.proto.sampling import Sampling
from lockstep.proto.shard_pb2 import Step, StepResult
from lockstep.shard.execution.confidence import ERROR, RIVALS, draft_while_sure
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step

STRIDE, SEED = 4, 2**63 + 5
LOGITS = torch.linspace(0, -2, RIVALS)


def drafting(passes, least_chance, settings=Sampling()):  # noqa: B008
    tokens = [0, *(-index * STRIDE - 1 for index in range(1, passes))]
    step = Step()
    for position, token in enumerate(tokens):
        step.draft_passes.append(build_step([SyntheticChunk([token], [1], position, sampling=settings)]))
        step.draft_passes[-1].least_chance = least_chance * bool(position)
    return step


def sampled(logprobs, token=0):
    return StepResult(
        token_ids=array("i", [token]).tobytes(),
        logprobs=array("f", [logprobs[token]]).tobytes(),
        top_ids=array("i", range(RIVALS)).tobytes(),
        top_logprobs=array("f", logprobs).tobytes(),
    )


def test_the_hosts_noise_is_the_samplers():
    assert sampling.uniform(SEED, 77, range(300)) == reference.uniform(SEED, 77, 300).tolist()


def test_the_margin_is_taken_after_the_requests_noise():
    keys = LOGITS / 0.5 - (-reference.uniform(SEED, 0, RIVALS).log()).log()
    (best, second), (token, _) = keys.topk(2)
    step = drafting(1, 0, Sampling(seed=SEED, temperature=0.5))
    result = draft_while_sure(step, iter([sampled((LOGITS / 0.5).log_softmax(0).tolist(), int(token))]), STRIDE)
    expected = 1 - math.exp(-0.5 * (best - second) / ERROR) / 2
    assert array("f", result.draft_chances[0])[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("leads", "ran"), [([9, 9, 9, 9], 4), ([9, 0.1, 9, 9], 2), ([1, 1, 1, 1], 3), ([math.nan, 9, 9, 9], 1)]
)
def test_no_pass_runs_once_the_drafts_are_unlikely_to_be_kept(leads, ran):
    passes = iter([sampled([0, *[-lead] * (RIVALS - 1)]) for lead in leads])
    assert len(draft_while_sure(drafting(4, 0.7), passes, STRIDE).drafts) == ran
    assert len(list(passes)) == 4 - ran
