"""The families of `tests/support/families.py`: against transformers, on three shards, and against their stored bits."""

import hashlib

import pytest
import torch

from tests.golden.models import integers
from tests.golden.test_golden import assert_golden
from tests.support.families import MODELS, write_family
from tests.support.local_model import our_logits, their_logits

IDS = integers("ids", 70).long()  # longer than every window, and than every original length
TOLERANCES = {"float": 1e-3, "integer": 2e-2}


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_with_the_stored_bits_on_one_shard_and_three(tmp_path, name):
    folder, hashes = write_family(tmp_path, name), {}
    expected = their_logits(folder, IDS)
    for arithmetic, tolerance in TOLERANCES.items():
        logits = our_logits(folder, IDS, arithmetic=arithmetic)
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert torch.equal(our_logits(folder, IDS, shards=3, arithmetic=arithmetic), logits)
        hashes[arithmetic] = hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]
    assert_golden(name, hashes)
