"""The families of `tests/support/families.py`: against transformers, on three shards, and against their stored bits."""

import hashlib

import pytest
import torch

from tests.golden.models import integers
from tests.golden.test_golden import assert_golden
from tests.support.families import MODELS, write_family
from tests.support.local_model import our_logits, their_logits

IDS = integers("ids", 70).long()  # longer than every window, and than every original length


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_with_the_stored_bits_on_one_shard_and_three(tmp_path, name):
    folder = write_family(tmp_path, name)
    logits = our_logits(folder, IDS)
    torch.testing.assert_close(logits, their_logits(folder, IDS), atol=1e-3, rtol=0)
    assert torch.equal(our_logits(folder, IDS, shards=3), logits)
    assert_golden(name, {"logits": hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]})
