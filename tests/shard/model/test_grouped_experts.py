"""Routing in groups, as a config asks for it."""

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from tests.support.families import write_family
from tests.support.local_model import our_logits, random_ids, their_logits

IDS = random_ids(40)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    changes = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
    return write_family(tmp_path_factory.mktemp("grouped"), "glm4_moe", **changes)


def test_matches_transformers_with_the_same_bits_on_three_shards(grouped):
    logits = our_logits(grouped, IDS)
    torch.testing.assert_close(logits, their_logits(grouped, IDS), atol=1e-3, rtol=0)
    assert torch.equal(our_logits(grouped, IDS, 3), logits)
    assert (our_logits(grouped, IDS, config_overrides={"topk_group": 4}) - logits).abs().max() > 0.1


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"n_group": 5}, "n_group"),
        ({"n_group": 12}, "n_group"),
        ({"topk_group": 5}, "topk_group"),
        ({"n_group": 6, "topk_group": 1}, "topk_group"),
        ({"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_groups_that_cannot_be_routed_are_refused(grouped, changes, named):
    with pytest.raises(StartupError, match=named):
        our_logits(grouped, IDS, config_overrides=changes)
