"""The options of LFM's configs, and the other layouts that their checkpoints come in."""

import pytest
import torch

from tests.golden.test_lfm_towers import IDS as IMAGE_IDS
from tests.golden.test_lfm_towers import UNITS
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.families import write_family
from tests.support.lfm_vision import write_lfm
from tests.support.local_model import our_logits, random_ids, their_logits, their_model
from tests.support.vision import our_logprobs

IDS = random_ids(40)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    ],
)
def test_the_other_value_of_each_option_matches_transformers(tmp_path, name, changes):
    folder = write_family(tmp_path, name, **changes)
    torch.testing.assert_close(our_logits(folder, IDS), their_logits(folder, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "published"), [("lfm2_moe", "experts.0.w1"), ("lfm3", "self_attn.gate_proj")])
def test_the_names_of_transformers_modules_serve_as_the_published_ones_do(tmp_path, name, published):
    old, new = write_family(tmp_path / "old", name), tmp_path / "new"
    their_model(old).bfloat16().save_pretrained(new, save_original_format=False)
    assert [any(published in each for each in read_tensors(folder)) for folder in (old, new)] == [True, False]
    assert torch.equal(our_logits(new, IDS), our_logits(old, IDS))


def test_siglip_may_have_the_prefix_that_transformers_4_gave_it(tmp_path):
    folder = write_lfm(tmp_path, "lfm2_vl-bare")
    expected, tensors = our_logprobs(folder, IMAGE_IDS, UNITS), read_tensors(folder)
    inner, outer = "vision_tower.vision_model.", "vision_tower."
    spellings = (inner, outer) if any(inner in name for name in tensors) else (outer, inner)
    write_tensors(folder, {name.replace(*spellings): tensor for name, tensor in tensors.items()})
    assert torch.equal(our_logprobs(folder, IMAGE_IDS, UNITS), expected)
