"""The models of `tests/support/poolers.py`: against their libraries, in any batch, and against their stored bits."""

import hashlib

import numpy as np
import pytest

from lockstep.proto.settings import BatchLimits, ModelSettings
from lockstep.shard.execution.synthetic import build_step
from tests.golden.test_golden import assert_golden
from tests.shard.devices.cuda.ranks import serve
from tests.shard.harness import Loaded, numbered, settings_for
from tests.support.poolers import LONGEST, POOLERS, fitted, inputs, pieces, their_vectors, vectors, write_pooler

LIMITS = BatchLimits(max_input_tokens=LONGEST, max_batch_prefill_tokens=256, max_batch_total_tokens=1024)
FLAGS = {"default": ({}, 1e-3), "float32": ({"dtype": "float32"}, 3e-5), "int8": ({"quantize": "int8"}, 0.1)}


@pytest.mark.parametrize("name", POOLERS)
def test_matches_its_library_with_the_stored_bits_in_any_batch(tmp_path, name):
    pooler, hashes = POOLERS[name], {}
    folder, chunks = write_pooler(tmp_path, pooler), fitted(pooler, inputs())
    expected = their_vectors(folder, pooler, chunks)
    scale = max(np.abs(expected).max(), 1)
    assert expected.std(axis=0).max() > 0.02, "too dull a model to show a fault"
    for flags, (settings, tolerance) in FLAGS.items():
        model = ModelSettings(model_id="tiny", path=str(folder), **settings)
        runner = Loaded(settings_for(model, limits=LIMITS)).runner()
        together = vectors([runner.run(build_step(chunks))], len(chunks))
        np.testing.assert_allclose(together, expected, atol=tolerance * scale, rtol=0)
        backwards = vectors([runner.run(build_step(chunks[::-1]), replay=False)], len(chunks))[::-1]
        alone = [step for chunk in chunks for step in pieces(chunk, LONGEST if pooler.is_encoder else 23)]
        assert together.tobytes() == backwards.tobytes() == vectors(map(runner.run, alone), len(chunks)).tobytes()
        hashes[flags] = hashlib.sha256(together.tobytes()).hexdigest()[:16]
    assert_golden(name, hashes)


@pytest.mark.parametrize(
    ("name", "quantize", "shards"),
    [("mpnet-mean", "int8", 2), ("bert-reranker", None, 3), ("modernbert-labels", None, 2), ("qwen3-answers", None, 2)],
)
def test_shards_and_threads_give_the_same_bits(tmp_path, name, quantize, shards):
    model = ModelSettings(model_id="tiny", path=str(write_pooler(tmp_path, POOLERS[name])), quantize=quantize)
    steps = numbered([build_step(fitted(POOLERS[name], inputs()))])
    one = Loaded(settings_for(model, limits=LIMITS)).runner().run(steps[0])
    (split,) = serve(model, steps, "cpu", shards, LIMITS, threads=2)
    assert one.vectors and split.vectors == one.vectors
