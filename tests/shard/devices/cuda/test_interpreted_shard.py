"""Tiny models through real shard processes whose device is Triton's interpreter, warm-up and self-test included."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lockstep.proto.sampling import Sampling
from lockstep.proto.settings import BatchLimits, ModelSettings
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.shard import harness
from tests.shard.devices.cuda.ranks import MIXED_TYPES, serve
from tests.support.checkpoints import write_checkpoint
from tests.support.families import write_family
from tests.support.gguf_blocks import write_blocks_model
from tests.support.poolers import POOLERS, fitted, inputs, vectors, write_pooler
from tests.support.quantized import publish
from tests.support.vision import FIRST_SPECIAL_ID, TILE, draw, encode, write_idefics3

pytestmark = pytest.mark.triton

GREEDY, SEEDED = Sampling(top_n=3), Sampling(seed=5, temperature=0.7, repetition_penalty=1.2, top_n=3)
PROMPT = list(range(40, 57))


def steps():
    """A prompt in two scored chunks with another beside it, then decodes that read their tokens on the device."""
    first, second = [4, 2], [3]
    chunks = [
        [SyntheticChunk(PROMPT[:10], first, sampled_rows=0, targets=PROMPT[1:11], saves={10: 1})],
        [
            SyntheticChunk(PROMPT[10:], first, 10, sampling=GREEDY, source=1, saves={17: 1}),
            SyntheticChunk([7, 8, 9], second, sampling=SEEDED, saves={3: 2}),
        ],
        [
            SyntheticChunk([-2], second, 3, sampling=SEEDED, source=2),
            SyntheticChunk([-1], first, 17, sampling=GREEDY, source=1, saves={18: 1}),
        ],
        [SyntheticChunk([-2, 5, 6], first, 18, sampled_rows=3, sampling=GREEDY, source=1)],
    ]
    return harness.numbered([build_step(step) for step in chunks])


@pytest.mark.parametrize(
    ("family", "shape", "quantize"),
    [
        ("qwen2", {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 48}, None),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, "int8"),
        ("qwen3_next", {}, None),
        ("lfm2", {}, None),
        ("gpt_oss", {}, "mxfp4"),
    ],
)
def test_matches_the_cpu_and_gives_the_same_bits_on_two_ranks(tmp_path, monkeypatch, family, shape, quantize):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    folder = plain = tmp_path / "model"
    if shape:
        write_checkpoint(folder, family, vocab_size=301, torch_dtype="float16", **shape)
    else:
        write_family(folder, family, intermediate_size=96)
    if quantize == "mxfp4":  # the CPU would round its activations too, so it serves the dequantized weights
        plain, quantize = publish(folder, quantize), None
    model = ModelSettings(model_id="tiny", path=str(folder), dtype="float16", quantize=quantize)
    one_rank, two_ranks = serve(model, steps(), "interpreter"), serve(model, steps(), "interpreter", 2)
    on_cpu = serve(replace(model, path=str(plain), arithmetic="float"), steps(), "cpu")

    assert [len(harness.ids(result)) for result in one_rank] == [10, 2, 2, 3]
    assert list(map(harness.bits, two_ranks)) == list(map(harness.bits, one_rank))
    for actual, expected in zip(one_rank, on_cpu, strict=True):
        assert harness.ids(actual) == harness.ids(expected)
        logprobs = (np.frombuffer(result.logprobs, np.float32) for result in (actual, expected))
        np.testing.assert_allclose(*logprobs, atol=0.05)


def test_a_gguf_file_of_mixed_types_matches_its_values_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    file, plain = write_blocks_model(tmp_path, MIXED_TYPES, tied=True)
    model = ModelSettings(model_id="tiny", path=str(file), dtype="float16")
    (actual,) = serve(model, steps()[:1], "interpreter")
    on_cpu = harness.Loaded(harness.settings_for(replace(model, path=str(plain), arithmetic="float"))).runner()
    logprobs = (np.frombuffer(result.logprobs, np.float32) for result in (actual, on_cpu.run(steps()[0])))
    np.testing.assert_allclose(*logprobs, atol=0.05)


@pytest.mark.parametrize(
    ("name", "quantize", "shards"),
    [
        ("mpnet-mean", "int8", 2),
        ("modernbert-labels", None, 1),
        ("roberta-layers", None, 1),
        ("gemma2-answers", None, 1),
    ],
)
def test_a_model_that_pools_matches_the_cpu_in_any_batch(tmp_path, monkeypatch, name, quantize, shards):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    folder, chunks = write_pooler(tmp_path, POOLERS[name]), fitted(POOLERS[name], inputs((9, 1, 5)))
    model = ModelSettings(model_id="tiny", path=str(folder), dtype="float16", quantize=quantize)
    limits = BatchLimits(max_input_tokens=9, max_batch_prefill_tokens=16, max_batch_size=3)
    steps = harness.numbered([build_step(chunks), build_step(chunks[2:])])
    actual = vectors(serve(model, steps, "interpreter", shards, limits), 4)
    on_cpu = harness.Loaded(harness.settings_for(replace(model, arithmetic="float"), limits=limits)).runner()
    assert actual[2].tobytes() == actual[3].tobytes()
    np.testing.assert_allclose(actual, vectors(map(on_cpu.run, steps), 4), atol=0.02)


def test_a_tower_matches_the_cpu_and_gives_the_same_bits_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    model = ModelSettings(model_id="tiny", path=str(write_idefics3(tmp_path, num_hidden_layers=1)), dtype="float16")
    pixels, rows, ids = draw(TILE, TILE), range(9, 0, -1), [*[FIRST_SPECIAL_ID] * 9, 50, 60]
    chunk = SyntheticChunk(ids, [1], sampled_rows=0, targets=[*ids[1:], 70], stored_rows=[*rows, 0, 0])
    first, rest = encode(pixels, rows, 0, 2), encode(pixels, rows, 2, 6)
    steps = harness.numbered([build_step([], encodes=[first]), build_step([chunk], encodes=[rest])])
    one_rank, two_ranks, on_cpu = (
        np.frombuffer(serve(model, steps, *place)[1].logprobs, np.float32)
        for place in (("interpreter", 1), ("interpreter", 2), ("cpu", 1))
    )
    assert two_ranks.tolist() == one_rank.tolist()
    np.testing.assert_allclose(one_rank, on_cpu, atol=0.03)
