"""Every family, the published quantized forms and a real model, on a GPU."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from benchmarks.launch import Launch
from lockstep.kernels.blocks import BlockType
from lockstep.proto.settings import BatchLimits, ModelSettings
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step, square_unit
from tests.shard import harness
from tests.shard.devices.cuda.ranks import MIXED_TYPES, serve
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.families import MODELS, write_family
from tests.support.gguf_blocks import write_blocks_model
from tests.support.local_model import random_ids, read_config, their_logits
from tests.support.poolers import LONGEST, POOLERS, fitted, inputs, pieces, vectors, write_pooler
from tests.support.quantized import CONFIGS, publish
from tests.support.towers import TOWERS

pytestmark = pytest.mark.gpu

IDS = random_ids(31).tolist()


def scoring(*cuts):
    return [
        build_step([SyntheticChunk(IDS[start:stop], [2, 1], start, 0, targets=IDS[start + 1 :], **state(start, stop))])
        for start, stop in pairwise(cuts)
    ]


def state(start, stop):
    return {"source": int(start > 0), "saves": {stop: 1}}


def logprobs(model, device):
    """Of a text in chunks, and of the same text a token at a time."""
    steps = harness.numbered([*scoring(0, 12, 21, 30), *scoring(*range(31))])
    return np.frombuffer(b"".join(result.logprobs for result in serve(model, steps, device)), np.float32).reshape(2, 30)


def check(folder, plain, dtype="float16"):
    model = ModelSettings(model_id="tiny", path=str(folder), dtype=dtype)
    chunked, decoded = logprobs(model, "cuda:0")
    assert chunked.tobytes() == decoded.tobytes()
    on_cpu, _ = logprobs(replace(model, path=str(plain), arithmetic="float"), "cpu")
    np.testing.assert_allclose(chunked, on_cpu, atol=0.05)


@pytest.mark.parametrize("name", [*FAMILIES, *MODELS])
def test_a_family_matches_the_cpu_with_the_same_bits_in_any_chunks(tmp_path, name):
    # At its usual width, two of its experts' logits for one token are 8e-4 apart, and float16 picks between them.
    changes = {"moe_intermediate_size": 56} if name == "qwen3_vl_moe_text" else {}
    write = partial(write_family, **changes) if name in MODELS else partial(write_checkpoint, vocab_size=300)
    folder = write(tmp_path, name)
    check(folder, folder)


def test_qwen4_matches_the_cpu_past_its_indexers_budget(tmp_path):
    """In 16 bits, rounding would choose between groups whose scores nearly tie."""
    folder = write_family(tmp_path, "qwen4_text", indexer_budget=8)
    check(folder, folder, "float32")


@pytest.mark.parametrize("kind", TOWERS)
def test_a_tower_matches_the_cpu(tmp_path, kind):
    folder = TOWERS[kind](tmp_path, kind)
    model = ModelSettings(model_id="tiny", path=str(folder), dtype="float16")
    limits = BatchLimits(max_total_tokens=96, max_batch_total_tokens=192, max_batch_size=2)
    on_cpu = harness.Loaded(harness.settings_for(replace(model, arithmetic="float"), limits=limits))
    unit = square_unit(read_config(folder).tower, 64, range(on_cpu.capacity.tower_stages))
    rows = np.frombuffer(unit.rows, np.int32).tolist()
    chunk = SyntheticChunk(IDS[: len(rows)], [2, 1], sampled_rows=0, targets=IDS[1:], stored_rows=rows)
    steps = harness.numbered([build_step([chunk], encodes=[unit])])
    results = *serve(model, steps, "cuda:0", limits=limits), on_cpu.runner().run(steps[0])
    np.testing.assert_allclose(*(np.frombuffer(each.logprobs, np.float32) for each in results), atol=0.05)


@pytest.mark.parametrize("form", CONFIGS)
def test_a_quantized_form_matches_its_values_on_the_cpu(tmp_path, form):
    folder = write_checkpoint(tmp_path / "model", vocab_size=300, hidden_size=128, intermediate_size=256)
    check(folder, publish(folder, form))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("types", [*({"": type.name} for type in BlockType), MIXED_TYPES], ids=str)
def test_a_gguf_file_matches_its_values_on_the_cpu(tmp_path, types, family):
    check(*write_blocks_model(tmp_path, types, family, tied=family == "llama"))


@pytest.mark.parametrize(
    ("name", "dtype", "quantize", "margin"),
    [
        *((name, "float16", None, 0.02) for name in POOLERS),
        *((name, None, None, 1e-3) for name in ("bert-mean", "mpnet-mean", "modernbert-labels", "qwen3-answers")),
        ("bert-reranker", "bfloat16", None, 0.1),
        ("mpnet-mean", None, "int8", 1e-3),
    ],
)
def test_a_model_that_pools_matches_the_cpu_with_the_same_bits_in_any_batch(tmp_path, name, dtype, quantize, margin):
    pooler, limits = POOLERS[name], BatchLimits(max_input_tokens=LONGEST, max_batch_prefill_tokens=256)
    model = ModelSettings(model_id="tiny", path=str(write_pooler(tmp_path, pooler)), dtype=dtype, quantize=quantize)
    chunks = fitted(pooler, inputs())
    alone = [step for chunk in chunks for step in pieces(chunk, LONGEST if pooler.is_encoder else 23)]
    steps = harness.numbered([build_step(chunks), *alone])
    together, apart = np.split(vectors(serve(model, steps, "cuda:0", limits=limits), 2 * len(chunks)), 2)
    assert together.tobytes() == apart.tobytes()
    on_cpu = harness.Loaded(harness.settings_for(replace(model, arithmetic="float"), limits=limits)).runner()
    expected = vectors([on_cpu.run(steps[0])], len(chunks))
    np.testing.assert_allclose(together, expected, atol=margin * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize(("dtype", "margin"), [("float16", 0.05), ("bfloat16", 0.4)])
def test_a_real_model_is_as_close_to_float32_as_its_type_allows(real_model, dtype, margin):
    ids = Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(topics["types"]).ids[:1500]
    with Launch(real_model, "--device", "cuda", "--dtype", dtype, "--max-batch-total-tokens", 8192) as launch:
        (choice,) = launch.call("/v1/completions", {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0})[
            "choices"
        ]
    theirs = their_logits(real_model, torch.tensor(ids)).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    errors = (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - theirs).abs()
    print(f"{dtype}: worst logprob error {errors.max():.4f}, mean {errors.mean():.4f}")
    assert errors.max() <= margin
