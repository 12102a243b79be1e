"""Qwen4's n-gram table: its layouts, its end token, and what becomes of its mapping when files change."""

import json
import os
import shutil
from contextlib import nullcontext

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.shard_pb2 import Change
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.planning.planner import make_planner
from lockstep.shard.planning.report import render
from lockstep.shard.updates import Updater
from tests.shard.harness import Loaded, settings_for
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.families import SIZES, write_family
from tests.support.local_model import our_logits, random_ids, their_logits

NAME, MODULE = "qwen4_moe_text", "model.layers.1.ple.ple_embedding"
TABLE, END = f"{MODULE}.ngram_embedding", SIZES["eos_token_id"]
IDS = random_ids(24).index_fill(0, torch.tensor([0, 5, 9, 10, 17]), END)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen4"), NAME)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def with_shards(folder, change, files=1):
    tensors = read_tensors(folder)
    write_tensors(folder, {name: change(each) if TABLE in name else each for name, each in tensors.items()}, files)
    return folder


def scores(runner):
    chunk = SyntheticChunk(IDS[:-1].tolist(), blocks=[1, 2], sampled_rows=0, targets=IDS[1:].tolist())
    return runner.run(build_step([chunk])).logprobs


def test_no_ngram_reaches_across_the_end_token_that_the_model_was_trained_with(folder):
    logits = our_logits(folder, IDS)
    torch.testing.assert_close(logits, their_logits(folder, IDS), atol=1e-3, rtol=0)
    assert torch.equal(our_logits(folder, IDS, config_overrides={"eos_token_id": 7}), logits)
    edit_config(folder, eos_token_id=[7, END])
    assert (our_logits(folder, IDS) - logits).abs().max() > 0.1


def test_a_table_reads_alike_from_many_files_from_one_tensor_and_in_scaled_fp8(folder):
    logits = our_logits(with_shards(folder, lambda each: each.to(torch.float8_e4m3fn).bfloat16(), files=7), IDS)
    tensors = read_tensors(folder)
    whole = torch.cat([tensors.pop(name) for name in sorted(tensors) if TABLE in name])
    fp8 = {f"{TABLE}.weight": (whole * 4).to(torch.float8_e4m3fn), f"{TABLE}.weight_scale": torch.tensor([0.25])}
    for table in ({f"{TABLE}.weight": whole}, fp8):
        write_tensors(folder, tensors | table)
        assert torch.equal(our_logits(folder, IDS), logits)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{TABLE}.shard_2.weight", None, "do not hold those of ngram_heads_offsets"),
        (f"{TABLE}.shard_1.weight", torch.zeros(9, 5, dtype=torch.bfloat16), "shard_1.weight is shaped"),
        (f"{TABLE}.shard_1.weight", torch.zeros(9, 5, dtype=torch.uint8), "is stored as U8"),
        (f"{MODULE}.ngram_heads_vocab_sizes", torch.zeros(4, dtype=torch.int64), "do not hold those"),
        (f"{MODULE}.layer_multipliers", torch.ones(3), "is stored as F32, not I64"),
    ],
)
def test_a_damaged_table_is_refused(folder, name, value, message):
    tensors = read_tensors(folder) | {name: value}
    write_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(StartupError, match=message):
        our_logits(folder, IDS)


def test_the_plan_names_the_table_and_keeps_no_room_for_it(folder):
    plans = []
    for rows in (json.loads((folder / "config.json").read_text())["ngram_vocab_size_base"], 2**28):
        edit_config(folder, ngram_vocab_size_base=rows)
        planner = make_planner(settings_for(folder))
        plans.append(planner.plan())
    assert plans[0] == plans[1]
    assert "The n-gram table (about 40.00 GiB in 16 bits) is mapped from its files" in render(planner, plans[1])


def test_a_captured_step_follows_new_weights_and_refuses_a_file_that_was_written(folder, tmp_path):
    newer = with_shards(shutil.copytree(folder, tmp_path / "newer"), torch.neg, files=3)
    wider = with_shards(shutil.copytree(folder, tmp_path / "wider"), torch.Tensor.float)
    loaded, expected = Loaded(settings_for(folder)), scores(Loaded(settings_for(newer)).runner())
    runner, updater = loaded.runner(), Updater(loaded.planner)
    assert scores(runner) != expected

    with pytest.raises(StartupError, match="is not stored in the tensors and the type of the launch's"):
        updater.stage(Change(folder=str(wider), listed=True), runner.model)
    updater.apply(Change(folder=str(newer), listed=True), runner.model, nullcontext())
    shutil.rmtree(folder)
    moved = newer.rename(tmp_path / "moved")
    assert scores(runner) == expected

    for file in moved.glob("*.safetensors"):
        os.truncate(file, 0)
    with pytest.raises(StartupError, match="changed while its n-gram table was mapped"):
        scores(runner)
