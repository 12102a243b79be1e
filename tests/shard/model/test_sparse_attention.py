"""Qwen4's indexer at other shapes than the golden models', and the configs that it refuses."""

from functools import partial

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from tests.support.families import FULL, write_family
from tests.support.local_model import our_logits, random_ids, read_config, their_logits

NAME, IDS, TOLERANCE = "qwen4_text", random_ids(70), 1e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen4"), NAME)


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_compress_ratio": 2, "indexer_budget": 6, "indexer_n_heads": 11, "indexer_head_dim": 16},
        {"indexer_compress_ratio": 8, "indexer_budget": 16, "indexer_head_dim": 22, "layer_types": [FULL, FULL]},
    ],
    ids=["pairs", "eights, without a recurrent layer"],
)
def test_matches_transformers_with_the_same_bits_on_two_shards(tmp_path, changes):
    folder = write_family(tmp_path, NAME, **changes)
    logits = our_logits(folder, IDS)
    torch.testing.assert_close(logits, their_logits(folder, IDS), atol=TOLERANCE, rtol=0)
    assert torch.equal(our_logits(folder, IDS, shards=2), logits)


def test_ties_go_to_the_earlier_group_as_in_transformers_stable_selection(tmp_path, monkeypatch):
    """With two heads, a quarter of the scores are zero. By default transformers leaves those to `torch.topk`."""
    from transformers.models.qwen4 import modeling_qwen4 as theirs

    monkeypatch.setattr(theirs, "select_topk_indices", partial(theirs.select_topk_indices, deterministic=True))
    folder = write_family(tmp_path, NAME, indexer_n_heads=2)
    torch.testing.assert_close(our_logits(folder, IDS), their_logits(folder, IDS), atol=TOLERANCE, rtol=0)


def test_the_budget_changes_only_the_tokens_past_it(folder):
    moved = (our_logits(folder, IDS, config_overrides={"indexer_budget": 72}) - our_logits(folder, IDS)).abs().amax(1)
    assert not moved[:35].any()
    assert moved[35:].all() and moved.max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("key", "value"), [("indexer_compress_ratio", 16), ("indexer_n_heads", 65), ("indexer_head_dim", 258)]
)
def test_an_indexer_that_is_not_served_is_refused_by_name(folder, key, value):
    with pytest.raises(StartupError, match=key):
        read_config(folder, config_overrides={key: value})
