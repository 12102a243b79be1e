"""Checkpoints as they lie on disks, whole or broken, and what loading them costs."""

import dataclasses
import gc
import json
import os
import random

import psutil
import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps, packed_bytes
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.weights import load_weights
from lockstep.shard.weights.checkpoint import PIECE_BYTES, Checkpoint, Stored
from lockstep.shard.weights.loader import staging_bytes
from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import our_logits, random_ids, read_config

IDS = random_ids(8)
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "my model", vocab_size=300)


def load(folder, rank=0, shards=1, **settings):
    config = read_config(folder, **settings)
    return load_weights(Blueprint(config, Partition(rank, shards)).sources, config.formats, folder, CpuOps(threads=1))


def weight_bytes(blueprint):
    return sum(source.num_bytes(packed_bytes) for source in blueprint.sources)


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(folder, **settings)
    assert "\n" not in str(caught.value) and "; " in str(caught.value)
    return str(caught.value)


def tensors_in(value):
    """By address, so that a tied weight counts once."""
    if isinstance(value, torch.Tensor):
        return {value.data_ptr(): value}
    children = vars(value).values() if dataclasses.is_dataclass(value) else value if isinstance(value, list) else ()
    return {address: tensor for child in children for address, tensor in tensors_in(child).items()}


def test_one_file_many_files_and_links_to_them_are_the_same_checkpoint(folder, tmp_path):
    logits, digest = our_logits(folder, IDS), load(folder).digest
    write_tensors(folder, read_tensors(folder), files=3)
    linked = tmp_path / "snapshot"
    linked.mkdir()
    for path in folder.iterdir():
        (linked / path.name).symlink_to(path)
    (folder / "consolidated.safetensors").write_bytes(b"not in the index, so never opened")
    for path in (folder, linked):
        assert torch.equal(our_logits(path, IDS), logits)
    (linked / "model.safetensors.index.json").unlink()
    assert load(linked).digest == load(folder, rank=1, shards=2).digest == digest
    assert load(write_checkpoint(tmp_path / "other", seed=1, vocab_size=300)).digest != digest


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is truncated or damaged" in refusal(folder)


def test_files_that_are_not_the_weights(folder):
    path = folder / "model.safetensors"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "git lfs pull" in refusal(folder)
    path.unlink()
    assert "has no .safetensors file" in refusal(folder)
    (folder / "pytorch_model.bin").write_bytes(b"never opened")
    assert "only pickled weights" in refusal(folder)
    path.symlink_to("nowhere")
    assert f"cannot read {path}" in refusal(folder)


def test_an_index_that_names_a_missing_file_or_one_elsewhere(folder):
    write_tensors(folder, read_tensors(folder), files=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "lacks model-00002-of-00002.safetensors" in refusal(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "../other.safetensors"}}))
    assert "must name files beside it" in refusal(folder)


def test_untied_without_a_head(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300, tie_word_embeddings=True)
    tied = our_logits(folder, IDS)
    edit_config(folder, tie_word_embeddings=False)
    assert "has no tensor lm_head.weight; if its head is its embedding, pass --config-override" in refusal(folder)
    assert torch.equal(our_logits(folder, IDS, config_overrides={"tie_word_embeddings": True}), tied)


def test_a_config_that_belongs_to_other_weights(folder):
    assert "[160, 64], but the config calls for [128, 64]" in refusal(
        folder, config_overrides={"intermediate_size": 128}
    )


def test_values_that_cannot_be_served(folder):
    tensors = read_tensors(folder)
    write_tensors(folder, tensors | {UP: tensors[UP].to(torch.int8)})
    assert f"{UP} is stored as I8" in refusal(folder)
    tensors[UP][3, 5] = 1e5
    write_tensors(folder, tensors)
    assert f"{UP} overflows float16" in refusal(folder, dtype="float16")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight", "model.norm.weight"])
def test_one_value_that_is_not_finite_is_refused_by_its_tensors_name(folder, name, dtype):
    tensors = {key: tensor.to(dtype) for key, tensor in read_tensors(folder).items()}
    kept = str(dtype).removeprefix("torch.")
    tensors[name].view(-1)[:2] = torch.tensor([torch.finfo(dtype).min, torch.finfo(dtype).max], dtype=dtype)
    write_tensors(folder, tensors)
    load(folder, dtype=kept)
    for value in (torch.nan, torch.inf, -torch.inf):
        tensors[name].view(-1)[-1] = value
        write_tensors(folder, tensors)
        for settings in ({"dtype": kept}, {"dtype": "float32", "quantize": "int8"}):
            assert f"{name} holds values that are not finite" in refusal(folder, **settings)


def digest_of(folder):
    with Checkpoint(folder) as checkpoint, checkpoint.hashing() as digest:
        return digest()


def test_any_changed_byte_changes_the_digest_though_size_and_date_stay(tmp_path):
    write_tensors(tmp_path, {"a": torch.zeros(PIECE_BYTES // 2 + 3), "b": torch.zeros(2, dtype=torch.int64)})
    path = tmp_path / "model.safetensors"
    original, stat = path.read_bytes(), path.stat()
    first = 8 + int.from_bytes(original[:8], "little")
    places = {first, len(original) - 1, *range(first + PIECE_BYTES, first + PIECE_BYTES + 32)}
    places |= set(random.Random(0).sample(range(first, len(original)), 30))
    digests = {digest_of(tmp_path)}
    for place in places:
        path.write_bytes(original[:place] + b"\x01" + original[place + 1 :])
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        digests.add(digest_of(tmp_path))
    assert len(digests) == 1 + len(places)


def test_weights_that_change_while_they_load_are_refused(folder):
    os.utime(folder / "model.safetensors", (0, 0))
    with Checkpoint(folder) as checkpoint, checkpoint.hashing() as digest:
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\0")
        with pytest.raises(StartupError, match="changed while they were being read"):
            digest()


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("qwen3_moe", False)])
def test_the_sizes_planned_from_the_config_are_the_sizes_allocated(tmp_path, family, tied, quantize):
    folder = write_checkpoint(tmp_path, family, vocab_size=300, tie_word_embeddings=tied)
    config = read_config(folder, quantize=quantize)
    for rank, shards in [(0, 1), (0, 3), (2, 3)]:
        weights = tensors_in(list(load(folder, rank, shards, quantize=quantize).by_source.values()))
        assert weight_bytes(Blueprint(config, Partition(rank, shards))) == sum(
            tensor.nbytes for tensor in weights.values()
        )


def test_a_rank_reads_its_slice_of_each_layer_and_no_more(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, vocab_size=300, hidden_size=256, intermediate_size=1024, num_key_value_heads=4)
    monkeypatch.setattr(Stored, "digest", lambda self: b"")  # which reads everything
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    load(folder, rank=1, shards=4)
    measured = 2 * 2 * 64 * 256 * 2  # its own key and value head of both layers, again for the cache's equalizers
    assert 0.24 < (sum(counts) - measured) / (folder / "model.safetensors").stat().st_size < 0.3


def test_no_second_copy_of_the_weights_stays(real_model):
    config = read_config(real_model)
    planned = weight_bytes(blueprint := Blueprint(config))
    assert staging_bytes(blueprint.sources) < planned / 4
    gc.collect()
    before = psutil.Process().memory_info().rss
    weights = load(real_model)
    assert psutil.Process().memory_info().rss - before < planned * 1.1
    assert weights.by_source[blueprint.head.projection.source] is weights.by_source[blueprint.input.table.source]
