"""Latent attention through real shard processes whose device is Triton's interpreter."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lockstep.proto.settings import ModelSettings
from tests.shard import harness
from tests.shard.devices.cuda.ranks import serve
from tests.shard.devices.cuda.test_interpreted_shard import steps
from tests.shard.weights.test_published import REPOSITORIES, publish

pytestmark = pytest.mark.soak


def test_published_fp8_matches_the_cpu_and_gives_the_same_bits_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    plain = publish(folder := tmp_path / "model", REPOSITORIES["DeepSeek-V3"])
    model = ModelSettings(model_id="tiny", path=str(folder), dtype="float16")
    one_rank, two_ranks = serve(model, steps(), "interpreter"), serve(model, steps(), "interpreter", 2)
    on_cpu = serve(replace(model, path=str(plain), arithmetic="float"), steps(), "cpu")

    assert list(map(harness.bits, two_ranks)) == list(map(harness.bits, one_rank))
    for actual, expected in zip(one_rank, on_cpu, strict=True):
        assert harness.ids(actual) == harness.ids(expected)
        logprobs = (np.frombuffer(result.logprobs, np.float32) for result in (actual, expected))
        np.testing.assert_allclose(*logprobs, atol=0.05)
