"""The published repositories that are too large to download, as the tiny copies of `tests/support/layouts.py`."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.router.text.loading import load_text
from lockstep.shard.model.drafts import blueprints
from lockstep.shard.model.heads.mtp import mtp_model
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.weights import load_weights
from lockstep.shard.weights.checkpoint import Stored
from tests.support.layouts import EOS, LAYOUTS, expanded, write_layout
from tests.support.local_model import our_logits, random_ids, read_config, their_model

IDS = random_ids(70)


@pytest.fixture
def read_names(monkeypatch):
    names, read_rows = set(), Stored.read_rows
    monkeypatch.setattr(Stored, "read_rows", lambda self, *args: names.add(self.name) or read_rows(self, *args))
    return names


@pytest.mark.parametrize("name", LAYOUTS)
def test_reads_every_text_tensor_and_matches_transformers_in_logits_and_stops(tmp_path, read_names, name):
    layout = LAYOUTS[name]
    folder = write_layout(tmp_path, layout)
    theirs, logits = their_model(folder), our_logits(folder, IDS)
    with torch.inference_mode():
        torch.testing.assert_close(logits, theirs(IDS[None]).logits[0], atol=1e-3, rtol=0)

    config = read_config(folder)
    if config.mtp_layer:
        _, head = blueprints(config, mtp_model(config, config.mtp_layer), Partition(), torch.float32, torch.float32)
        load_weights(head.sources, config.formats, folder, CpuOps())
    assert read_names == set(expanded(layout.tensors))

    their_stops = torch.tensor(theirs.generation_config.eos_token_id).flatten().tolist()
    assert load_text(folder).tokenizer.eos_ids == layout.stops == {*their_stops, EOS}


def test_transposed_experts_have_the_same_bits_on_three_shards(tmp_path):
    folder = write_layout(tmp_path, LAYOUTS["Qwen3-VL-235B-A22B"])
    assert torch.equal(*(our_logits(folder, IDS, shards, arithmetic="integer") for shards in (1, 3)))


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_a_flat_config_that_was_saved_again_with_a_text_config_is_the_same_model(tmp_path, model_type):
    layout = LAYOUTS["Qwen2.5-VL-7B"]
    flat = layout.config | {"model_type": model_type, "tie_word_embeddings": True}
    nested = {"model_type": model_type, "tie_word_embeddings": False, "text_config": flat}
    tensors = {name: shape for name, shape in layout.tensors.items() if name != "lm_head.weight"}
    first, second = (
        read_config(write_layout(tmp_path, replace(layout, config=config, tensors=tensors)))
        for config in (flat, nested)
    )
    assert first == second and first.tied
