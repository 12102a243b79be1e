"""Each family against transformers, and at several shard counts against itself."""

import pytest
import torch

from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.support.families import write_family
from tests.support.local_model import our_logits, random_ids, their_logits, their_model

IDS = random_ids(70)
TOLERANCE = 1e-3  # float32 on both sides; the faults below move a logit by a hundred times as much
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20}

MODELS = {
    "llama": ("llama", {}),
    "llama-2": ("llama", {"num_key_value_heads": 4, "torch_dtype": "float16"}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "torch_dtype": "float32"}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-odd-sizes": ("llama", {"hidden_size": 76, "intermediate_size": 101, "head_dim": 22}),
    "codellama": ("llama", {"rope_theta": 1e6, "num_key_value_heads": 1}),
    "mistral": ("mistral", {}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {"sliding_window": 20, "max_window_layers": 0, "use_sliding_window": False}),
    "qwen2-late-window": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3-layer-types": ("qwen3", QWEN_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "mixtral": ("mixtral", {}),
    "mixtral-window": ("mixtral", {"sliding_window": 17}),
    "qwen3-moe": ("qwen3_moe", {}),
    "qwen3-moe-dense-first": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3-moe-dense-last": ("qwen3_moe", QWEN_WINDOW | {"num_hidden_layers": 3, "decoder_sparse_step": 2}),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_with_the_same_bits_on_any_number_of_shards(tmp_path, name):
    family, config = MODELS[name]
    folder = write_checkpoint(tmp_path, family, vocab_size=300, **config)
    logits = our_logits(folder, IDS)
    torch.testing.assert_close(logits, their_logits(folder, IDS), atol=TOLERANCE, rtol=0)
    for shards in (2, 3, 4):
        assert torch.equal(our_logits(folder, IDS, shards), logits)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("llama", {"rope_theta": 11_000}),
        ("mistral", {"sliding_window": 25}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_the_weights_are_large_enough_to_show_a_fault(tmp_path, family, fault):
    folder = write_checkpoint(tmp_path, family, vocab_size=300)
    moved = our_logits(folder, IDS, config_overrides=fault) - our_logits(folder, IDS)
    assert moved.abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize(("heads", "kv_heads", "shard_counts"), [(4, 1, (2, 4)), (9, 3, (2, 4, 5, 9)), (16, 8, (3, 8))])
def test_uneven_splits_and_more_shards_than_kv_heads(tmp_path, heads, kv_heads, shard_counts):
    folder = write_checkpoint(
        tmp_path, vocab_size=300, hidden_size=16 * heads, num_attention_heads=heads, num_key_value_heads=kv_heads
    )
    logits = our_logits(folder, IDS)
    for shards in shard_counts:
        assert torch.equal(our_logits(folder, IDS, shards), logits)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_reads_what_todays_transformers_saves(tmp_path, family):
    rope = {"type": "linear", "factor": 2.0}
    old = write_checkpoint(tmp_path / "old", family, vocab_size=300, rope_theta=500.0, rope_scaling=rope)
    their_model(old).bfloat16().save_pretrained(tmp_path / "new", max_shard_size="100KB")
    assert torch.equal(our_logits(tmp_path / "new", IDS), our_logits(old, IDS))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2", {"full_attn_idxs": [0, 1, 2], "conv_bias": True}),
        ("glm4_moe", {"first_k_dense_replace": 2, "n_group": 5}),
        ("qwen2_moe", {"num_experts": 0}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
    ],
)
def test_a_model_is_not_refused_for_layers_that_it_lacks(tmp_path, name, changes):
    folder = write_family(tmp_path, name, **changes)
    torch.testing.assert_close(our_logits(folder, IDS), their_logits(folder, IDS), atol=TOLERANCE, rtol=0)


def test_tied_checkpoints_agree_whichever_of_the_two_tensors_they_store(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300, tie_word_embeddings=True)
    logits, tensors = our_logits(folder, IDS), read_tensors(folder)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    write_tensors(folder, tensors)
    assert torch.equal(our_logits(folder, IDS), logits)

    edit_config(folder, tie_word_embeddings=False)
    assert torch.equal(our_logits(folder, IDS), logits)

    edit_config(folder, tie_word_embeddings=True)
    del tensors["model.embed_tokens.weight"]
    write_tensors(folder, tensors)
    assert torch.equal(our_logits(folder, IDS, shards=2), logits)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_rounds_the_matrices(tmp_path, dtype):
    folder = write_checkpoint(tmp_path, vocab_size=300, torch_dtype="float32")
    exact, logits = our_logits(folder, IDS), our_logits(folder, IDS, dtype=dtype)
    narrow = getattr(torch, dtype)
    write_tensors(folder, {n: t.to(narrow).float() if t.dim() == 2 else t for n, t in read_tensors(folder).items()})
    assert torch.equal(logits, our_logits(folder, IDS))
    assert not torch.equal(logits, exact)


@pytest.mark.parametrize("shrunk", [True, False], ids=["met by small weights", "met by ordinary weights"])
def test_with_outlier_channels_integers_are_closer_to_float32_than_bfloat16_activations_are(tmp_path, shrunk):
    folder = write_checkpoint(tmp_path, vocab_size=300, hidden_size=320)
    tensors, channels = read_tensors(folder), [7, 300]
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[channels] *= 256 if shrunk else 16
        elif shrunk and name.endswith(
            ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")
        ):
            tensor[:, channels] /= 256
    write_tensors(folder, tensors)
    exact, rounding = their_logits(folder, IDS), their_model(folder)
    for module in rounding.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    with torch.inference_mode():
        allowed = (rounding(IDS[None]).logits[0] - exact).abs().max()
    logits = our_logits(folder, IDS, arithmetic="integer")
    assert (logits - exact).abs().max() < allowed / 4
    assert torch.equal(our_logits(folder, IDS, 3, arithmetic="integer"), logits)


def test_a_tied_table_in_integers_has_the_same_bits_on_any_number_of_shards(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300, hidden_size=608, tie_word_embeddings=True)
    logits = our_logits(folder, IDS, arithmetic="integer")
    assert all(torch.equal(our_logits(folder, IDS, shards, arithmetic="integer"), logits) for shards in (2, 3, 4))
