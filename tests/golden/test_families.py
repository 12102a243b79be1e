"""The families of `tests/support/families.py`: against transformers, on three shards, and against their stored bits."""

import hashlib

import numpy as np
import pytest
import torch

from lockstep.proto.sampling import Sampling
from lockstep.proto.settings import BatchLimits
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.golden.models import integers
from tests.golden.test_golden import assert_golden
from tests.shard.harness import Loaded, settings_for
from tests.support.families import MODELS, write_family
from tests.support.local_model import our_logits, their_logits

IDS = integers("ids", 70).long()  # longer than every window, and than every original length
TOP_N = 5
LIMITS = BatchLimits(max_total_tokens=80, max_batch_total_tokens=1024, max_batch_size=2)


def scored_by_the_runner(folder):
    """At default flags, in two chunks: each next token's logprob, and the likeliest ids with theirs."""
    runner, ids = Loaded(settings_for(folder, limits=LIMITS)).runner(), IDS.tolist()
    results = []
    for start, stop in ((0, 41), (41, len(ids) - 1)):
        chunk = SyntheticChunk(
            ids[start:stop],
            blocks=[5, 1, 4, 2, 3],
            start=start,
            sampled_rows=0,
            sampling=Sampling(top_n=TOP_N),
            targets=ids[start + 1 : stop + 1],
            source=int(start > 0),
            saves={stop: 1},
        )
        results.append(runner.run(build_step([chunk])))
    logprobs, top_ids, top_logprobs = (
        torch.from_numpy(np.frombuffer(b"".join(getattr(each, name) for each in results), dtype).copy())
        for name, dtype in (("logprobs", "<f4"), ("top_ids", "<i4"), ("top_logprobs", "<f4"))
    )
    chosen = torch.cat([IDS[1:, None], top_ids.view(-1, TOP_N).long()], dim=1)
    return chosen, torch.cat([logprobs[:, None], top_logprobs.view(-1, TOP_N)], dim=1)


def digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_with_the_stored_bits_on_one_shard_and_three(tmp_path, name):
    folder = write_family(tmp_path, name)
    expected = their_logits(folder, IDS)
    chosen, logprobs = scored_by_the_runner(folder)
    torch.testing.assert_close(logprobs, expected[:-1].log_softmax(-1).gather(1, chosen), atol=2e-2, rtol=0)
    hashes = {"runner": digest(logprobs)}
    for arithmetic, kv_dtype, tolerance in (("float", torch.float32, 1e-3), ("integer", torch.int16, 2e-2)):
        logits = our_logits(folder, IDS, arithmetic=arithmetic, kv_dtype=kv_dtype)
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert torch.equal(our_logits(folder, IDS, shards=3, arithmetic=arithmetic, kv_dtype=kv_dtype), logits)
        hashes[arithmetic] = digest(logits)
    assert_golden(name, hashes)
