"""Each architecture's GGUF against the checkpoint that it was made from, which other tests hold to transformers."""

import re

import numpy as np
import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source import open_source
from lockstep.shard.weights.checkpoint import Checkpoint
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.families import FULL, SLIDING, YARN, write_family
from tests.support.gguf_families import converted, write_converted, write_parts
from tests.support.layouts import LAYOUTS, write_layout
from tests.support.local_model import our_logits, random_ids, read_config
from tests.support.server import Server

IDS = random_ids(40)  # longer than every window
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CHECKPOINTS = {
    "llama": {},
    "llama-3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}, "tie_word_embeddings": True},
    "llama-biased": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "mixtral": {},
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {},
    "qwen3_moe": {},
}
FAMILIES = {
    "gemma3_text": {"query_pre_attn_scalar": 24, "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]},
    "gpt_oss": {"intermediate_size": 96},  # square, as the real ones are, so that no shape shows a transposition
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3_5_text": {"linear_num_value_heads": 6},  # an order that is not its own inverse
    "granitemoehybrid-mamba": {"mamba_n_groups": 2, "num_local_experts": 0},
    "smollm3": {"use_sliding_window": False},
    **{name: {} for name in ("gemma4_text-shared-kv", "gemma4_text-experts", "phi3", "qwen3_next", "qwen3_5_moe_text")},
    **{f"granite{end}": {} for end in ("", "moe", "moeshared", "moehybrid-dense", "moehybrid-experts")},
    **{f"qwen{size}_text": {} for size in ("2_5_vl", "3_vl", "3_vl_moe")},
}
# Their files hold a rope's factors or a decay as float32, which the checkpoint has in another form.
ROUNDED = ("llama-3", "phi3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "granitemoehybrid-mamba")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}

    def write(name):
        if name not in folders:
            folders[name] = folder = tmp_path_factory.mktemp(name)
            if name in FAMILIES:
                write_family(folder, name, **FAMILIES[name])
            else:
                write_checkpoint(folder, name.partition("-")[0], vocab_size=300, **CHECKPOINTS[name])
        return folders[name]

    return write


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A family's file, after a function has changed its keys and tensors."""

    def write(name, edit, architecture=None):
        own, keys, tensors = converted(checkpoint(name))
        edit(keys, tensors)
        return write_parts(checkpoint(name), tmp_path / "edited.gguf", architecture or own, keys, tensors)

    return write


def assert_same_logits(name, path, folder, shards=1):
    tolerance = 1e-4 if name in ROUNDED else 0
    torch.testing.assert_close(our_logits(path, IDS, shards), our_logits(folder, IDS), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CHECKPOINTS | FAMILIES)
def test_three_shards_of_a_gguf_give_the_logits_of_its_checkpoint(checkpoint, tmp_path, name):
    assert_same_logits(name, write_converted(checkpoint(name), tmp_path / "model.gguf"), checkpoint(name), shards=3)


def fuse(whole, *parts, axis=0):
    def edit(keys, tensors):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            found = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], whole)] = np.concatenate(found, axis)

    return edit


def rename(tensors, old, new):
    for name in [name for name in tensors if re.search(old, name)]:
        tensors[re.sub(old, new, name)] = tensors.pop(name)


def experts_apart(keys, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{expert}"): each for expert, each in enumerate(tensors.pop(name))}


def first_llama(keys, tensors):
    keys["tensor_data_layout"] = "Meta AI original pth"
    for key in ("attention.key_length", "attention.value_length", "rope.freq_base"):
        del keys[key]


def ollamas_gpt_oss(keys, tensors):
    del keys["rope.scaling.type"]
    for old, new in {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"}.items():
        rename(tensors, old, new)


def ollamas_ministral(keys, tensors):
    keys["rope.scaling_beta"] = keys.pop("attention.temperature_scale")
    keys["rope.scaling.mscale_all_dim"] = keys.pop("rope.scaling.yarn_log_multiplier")
    keys |= {"rope.scaling.mscale": 1.0, "vision.block_count": 1, "image_token_index": 10, "spatial_merge_size": 2}
    tensors["v.blk.0.attn_q.weight"] = tensors["mm.norm.weight"] = np.ones(4, np.float32)


def ollamas_qwen(keys, tensors):
    keys["attention.head_count_kv"] = [0 if each else 2 for each in keys.pop("attention.recurrent_layers")]
    keys |= {"ssm.v_head_reordered": True, "norm_top_k_prob": True, "rope.mrope_interleaved": True}
    rename(tensors, r"ssm_dt\.bias", "ssm_dt")


@pytest.mark.parametrize(
    ("name", "edit", "architecture"),
    [
        ("llama", first_llama, None),
        ("mixtral", experts_apart, None),
        ("llama-biased", fuse("attn_qkv", "attn_q", "attn_k", "attn_v"), None),
        ("qwen3_5_text", fuse("attn_qkv_gate", "attn_qkv", "attn_gate"), None),
        ("qwen3_5_text", fuse("ssm_beta_alpha", "ssm_beta", "ssm_alpha"), None),
        ("qwen3_5_moe_text", fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1), None),
        ("granitemoehybrid-experts", lambda keys, tensors: None, "granitehybrid"),
        ("gpt_oss", ollamas_gpt_oss, "gptoss"),
        ("ministral3", ollamas_ministral, None),
        ("qwen3_5_moe_text", ollamas_qwen, None),
    ],
)
def test_what_other_converters_write_is_the_same_model(checkpoint, edited, name, edit, architecture):
    assert_same_logits(name, edited(name, edit, architecture), checkpoint(name))


@pytest.mark.parametrize(("layers", "scalar", "factor", "cap"), [(26, 24, None, None), (62, 16, 8.0, 30.0)])
def test_what_ollamas_gemma3_leaves_unsaid_follows_from_its_size(edited, layers, scalar, factor, cap):
    def edit(keys, tensors):
        for key in ("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"):
            del keys[key]
        keys |= {"block_count": layers, "rope.local.freq_base": 5e3, "final_logit_softcapping": 30.0}
        first = {name.removeprefix("blk.0."): each for name, each in tensors.items() if name.startswith("blk.0.")}
        tensors |= {f"blk.{layer}.{name}": each for layer in range(layers) for name, each in first.items()}

    config = open_source(edited("gemma3_text", edit)).config()
    ropes = config["rope_parameters"]
    assert (config["query_pre_attn_scalar"], config["final_logit_softcapping"]) == (scalar, cap)
    assert (ropes[FULL].get("factor"), ropes[SLIDING]["rope_theta"]) == (factor, 5e3)


def test_the_mtp_head_has_the_weights_of_the_checkpoints(tmp_path):
    folder = write_layout(tmp_path, LAYOUTS["Qwen3.5-4B"])
    path = write_converted(folder, tmp_path / "model.gguf")
    assert read_config(path).mtp_layer == read_config(folder).mtp_layer
    with Checkpoint(folder) as original, Checkpoint(path) as restored:
        names = [name for name in original.tensors if name.startswith("mtp.")]
        assert names and all(torch.equal(original.get(n).read_floats(), restored.get(n).read_floats()) for n in names)


def setting(key, value):
    return lambda keys, tensors: keys.update({key: value})


def adding(name, *shape):
    return lambda keys, tensors: tensors.update({name: np.zeros(shape, np.float32)})


@pytest.mark.parametrize(
    ("name", "edit", "architecture", "words"),
    [
        ("llama", setting("vocab_size", 300), "deepseek2", "architecture 'deepseek2'"),
        ("llama", adding("output.bias", 300), None, "tensor 'output.bias'"),
        ("llama", adding("blk.1.attn_q.bias", 64), None, "tensor 'blk.1.attn_q.bias'"),
        ("llama", adding("blk.0.attn_q.scale", 1), None, "tensor 'blk.0.attn_q.scale'"),
        ("llama", setting("block_count", 1), None, "tensor 'blk.1."),
        ("llama", setting("block_count", 3), None, "no tensor blk.2."),
        ("llama", setting("attention.clamp_kqv", 8.0), None, "key llama.attention.clamp_kqv"),
        ("llama", setting("attention.causal", False), None, "attention.causal"),
        ("llama", setting("attention.value_length", 8), None, "attention.value_length"),
        ("llama", setting("attention.head_count_kv", [2, 4]), None, "attention.head_count_kv"),
        ("llama", setting("attention.head_count", 2**30), None, "over all heads"),
        ("llama", setting("attention.head_count", 8), None, "blk.0.attn_q.weight"),
        ("llama", setting("rope.scaling.type", "other"), None, "rope.scaling.type"),
        ("llama-3", adding("rope_freqs.weight", 8), None, "rope_freqs.weight .* must hold positive"),
        ("llama-3", setting("rope.scaling.factor", 2.0), None, "tensor 'rope_freqs.weight'"),
        ("qwen3", setting("pooling_type", 3), None, "embeds or reranks"),
        ("granite", adding("blk.1.ssm_in.weight", 4, 4), "granitehybrid", "ssm.conv_kernel"),
        ("granitemoehybrid-mamba", adding("blk.1.ssm_in.weight", 4, 4), None, "only Mamba layers"),
        ("granitemoehybrid-mamba", setting("ssm.time_step_rank", 7), None, "ssm.time_step_rank"),
        ("qwen3_5_text", setting("ssm.v_head_reordered", False), None, "ssm.v_head_reordered"),
        ("gpt_oss", fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1), None, "ffn_gate_exps"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(edited, name, edit, architecture, words):
    with pytest.raises(StartupError, match=words):
        read_config(edited(name, edit, architecture))


# Between them: rows in another order, columns too, and modules that the file has in two parts.
@pytest.mark.parametrize("name", ["granitemoehybrid-dense", "qwen3_5_text"])
def test_an_adapter_of_the_checkpoint_fits_its_gguf(checkpoint, tmp_path, name):
    adapted = write_adapter(tmp_path / "adapter", checkpoint(name))
    path = write_converted(checkpoint(name), tmp_path / "model.gguf", "BF16")
    body = {"model": "a", "prompt": IDS.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
    limits = "--max-total-tokens", 64, "--max-batch-total-tokens", 256
    with Server(path, "--lora-adapters", f"a={tmp_path / 'adapter'}", *limits) as server:
        (choice,) = server.post("/v1/completions", body).json()["choices"]
    with torch.inference_mode():
        theirs = adapted(IDS[None]).logits[0].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"][1:]), theirs, atol=0.02, rtol=0)
