"""The default KV cache against transformers in float32: on real models, and on keys and values of any size."""

import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from lockstep.shard.weights import kv_equalizers
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.families import write_family
from tests.support.local_model import our_logits, random_ids, their_logits
from tests.support.server import Server

TEXT = """The ferry left at dawn with forty sheep, a piano and a dentist, none of whom had been to sea before.
By noon the wind had turned, and the captain, who kept bees in the summer, was telling anyone who would listen that
he had seen worse in 1987.

def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return a

Exports fell 3.8% to $27,604,113 in March; 19 * 42 = 798, and the square root of 2 is about 1.41421.
Morgen regnet es im ganzen Norden. La bibliothèque ferme à dix-huit heures. Mañana no hay clase. Где вокзал? 我想喝茶。
{"order": 5120, "items": ["rope", "tar"], "paid": false}
UPDATE ships SET port = 'Oban' WHERE draught < 4;
A glacier moves because ice deforms under its own weight, and because meltwater lets it slide over the rock beneath.
The stones that it carries scratch the valley floor, and long after the ice has gone they show which way it went.
"""
HUGE = 2.0**20
KEY = {"authorization": "Bearer key"}


def logprobs(logits, ids):
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def served_logprobs(server, ids):
    body = {"prompt": ids.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = server.post("/v1/completions", body, headers=KEY).json()["choices"]
    return torch.tensor(choice["logprobs"]["token_logprobs"][1:])


def rescale(folder, factors):
    """Multiplies the tensors of every layer whose names end so."""
    tensors = read_tensors(folder)
    for ending, factor in factors.items():
        chosen = [tensor.mul_(factor) for name, tensor in tensors.items() if name.endswith(ending)]
        assert chosen
    write_tensors(folder, tensors)
    return folder


def scaled_by(factor, keys=("k_proj", "q_proj")):
    """What changes the size of the keys and the values, and not the model's answers."""
    larger, smaller = zip(keys, ("v_proj", "o_proj"), strict=True)
    return {f"{name}.weight": factor for name in larger} | {f"{name}.weight": 1 / factor for name in smaller}


@pytest.mark.parametrize(
    ("model", "revision", "bound"),
    [
        # Its scores are in the tens of thousands, so a float16 cache is off by 1.
        ("EleutherAI/pythia-70m", "a39f36b100fe8a5377810d56c3f4789b9c53ac42", 0.15),
        ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e", 0.02),
    ],
)
def test_real_models_with_large_keys(model, revision, bound):
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folder = snapshot_download(model, revision=revision, allow_patterns=files)
    ids = torch.tensor(Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids[:300])
    with Server(folder) as server:
        ours = served_logprobs(server, ids)
    torch.testing.assert_close(ours, logprobs(their_logits(folder, ids), ids), atol=bound, rtol=0)


def test_huge_keys_and_values_at_launch_and_tiny_ones_after_an_update(tmp_path):
    plain, ids = write_checkpoint(tmp_path / "plain", vocab_size=300), random_ids(60)
    huge = rescale(shutil.copytree(plain, tmp_path / "huge"), scaled_by(HUGE))
    other = write_checkpoint(tmp_path / "other", seed=1, vocab_size=300)
    with Server(huge, "--update-dir", tmp_path, "--api-key", "key") as server:
        torch.testing.assert_close(
            served_logprobs(server, ids), logprobs(their_logits(plain, ids), ids), atol=5e-3, rtol=0
        )
        expected = logprobs(their_logits(other, ids), ids)
        for name, factor in (("larger", HUGE), ("smaller", 1 / HUGE)):
            rescale(shutil.copytree(other, tmp_path / name), scaled_by(factor))
            assert server.post("/update_weights", {"weight_dir": name}, headers=KEY).ok
            torch.testing.assert_close(served_logprobs(server, ids), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("factor", [HUGE, 2.0**-60])
def test_olmo2_whose_projections_read_no_norm(tmp_path, factor):
    folder, ids = write_family(tmp_path, "olmo2"), random_ids(60)
    expected = logprobs(their_logits(folder, ids), ids)
    rescale(folder, scaled_by(factor, keys=("k_norm", "q_norm")))
    ours = our_logits(folder, ids, shards=2, kv_dtype=torch.int16, arithmetic="integer")
    torch.testing.assert_close(logprobs(ours, ids), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("family", "keys", "queries"), [("qwen2", "k_proj", "q_proj"), ("qwen3", "k_norm", "q_norm")])
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_channels_of_a_head_whose_sizes_differ_hugely(tmp_path, family, keys, queries, share):
    folder, ids = write_checkpoint(tmp_path, family, vocab_size=300, head_dim=32), random_ids(60)
    expected, tensors = logprobs(their_logits(folder, ids), ids), read_tensors(folder)
    draws = torch.rand(2, 32, generator=torch.Generator().manual_seed(0))
    sizes = torch.where(draws < share, torch.where(draws < 0.8 * share, HUGE, 1 / HUGE), 1)
    paired = sizes[: 1 + (keys == "k_proj"), :16].repeat(1, 2)  # as rope pairs them; all heads share a norm
    undone = 1 / paired.repeat_interleave(len(paired), dim=0)
    by_module = {keys: paired, queries: undone, "v_proj": sizes, "o_proj": 1 / sizes.repeat_interleave(2, dim=0)}
    for name, tensor in tensors.items():
        if (factors := by_module.get(name.split(".")[-2])) is not None:
            channels_last = tensor if "o_proj" in name else tensor.t()
            channels_last *= factors.flatten().repeat(channels_last.shape[-1] // factors.numel())
    write_tensors(folder, tensors)
    one, three = (our_logits(folder, ids, shards, kv_dtype=torch.int16) for shards in (1, 3))
    torch.testing.assert_close(logprobs(one, ids), expected, atol=5e-3, rtol=0)
    assert torch.equal(one, three)


@pytest.mark.parametrize("family", ["deepseek_v2-lite", "glm4_moe_lite"])  # whose ropes pair differently
def test_channels_of_a_latent_row_whose_sizes_differ_hugely(tmp_path, family):
    folder, ids = write_family(tmp_path, family, attention_bias=False), random_ids(60)
    expected, tensors = logprobs(their_logits(folder, ids), ids), read_tensors(folder)
    latent, rotary = torch.ones(48), torch.ones(8)
    latent[[3, 40]], latent[17], rotary[[0, 1] if "v2" in family else [1, 5]] = HUGE, 1 / HUGE, HUGE
    for name, tensor in tensors.items():
        match name.split(".")[-2]:
            case "kv_a_layernorm":
                tensor *= latent
            case "kv_b_proj":
                tensor /= latent
            case "kv_a_proj_with_mqa":
                tensor[48:] *= rotary[:, None]
            case "q_proj" | "q_b_proj":
                tensor.view(6, 32, -1)[:, 24:] /= rotary[:, None]
    write_tensors(folder, tensors)
    one, three = (our_logits(folder, ids, shards, kv_dtype=torch.int16) for shards in (1, 3))
    torch.testing.assert_close(logprobs(one, ids), expected, atol=5e-3, rtol=0)
    assert torch.equal(one, three)


@pytest.mark.parametrize("family", ["gemma4_text-shared-kv", "olmo2", "cohere", "qwen3_5_text", "gpt2", "falcon-40b"])
def test_every_rank_finds_the_same_equalizers_in_any_layout(tmp_path, monkeypatch, family):
    folder, ids = write_family(tmp_path, family), random_ids(20)
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(0)
    for tensor in (tensor for name, tensor in tensors.items() if "att" in name):
        for shape in (tensor.shape[-1:], (*tensor.shape[:-1], 1)):
            tensor *= 2.0 ** torch.randint(-2, 2, shape, generator=generator)
    write_tensors(folder, tensors)
    monkeypatch.setattr(kv_equalizers, "LEAST_DOUBLINGS", 1000)
    plain, plain_codes = (our_logits(folder, ids, kv_dtype=dtype) for dtype in (torch.float32, torch.int16))
    monkeypatch.setattr(kv_equalizers, "LEAST_DOUBLINGS", 0)
    assert torch.equal(our_logits(folder, ids), plain), "powers of two change no bit of a float32 cache's answer"
    one, three = (our_logits(folder, ids, shards, kv_dtype=torch.int16) for shards in (1, 3))
    assert torch.equal(one, three) and not torch.equal(one, plain_codes)
