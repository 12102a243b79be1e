"""Tiny random checkpoints in the hub's layout. Weights are large enough that a wrong rope, mask or expert shows."""

import itertools
import json
import shutil
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.conftest import REAL_MODEL, REAL_REVISION

SMOLLM_VOCAB_SIZE = 49152
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2, as in SmolLM2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

BASE_CONFIG = {
    "vocab_size": SMOLLM_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": 24},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"]},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 32},
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
    },
}


def write_checkpoint(folder, family="llama", seed=0, *, tokenizer=None, special_tokens=(), files=1, **config):
    """Write a checkpoint and return its folder. Further keywords are keys of config.json.

    It has SmolLM2's tokenizer and chat template, unless `vocab_size` (at least 260, or 300 to be safe with extra
    `special_tokens`) or `tokenizer` is given. Then it has its own, with a ChatML template: "byte-level", the default,
    or "sentencepiece", which adds a BOS and falls back to bytes as Llama 2's does.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, **BASE_CONFIG, **FAMILIES[family], **config}
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {key: config[key] for key in ("bos_token_id", "eos_token_id")})
    write_tensors(folder, _random_tensors(config, seed), files)
    if tokenizer is None and not special_tokens and config["vocab_size"] == SMOLLM_VOCAB_SIZE:
        _copy_real_tokenizer(folder)
    else:
        write_tokenizer(folder, tokenizer or "byte-level", config["vocab_size"], [*SPECIAL_TOKENS, *special_tokens])
    return folder


def read_tensors(folder):
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    return tensors


def write_tensors(folder, tensors, files=1):
    """Replace a checkpoint's weights, in one file or in several with an index."""
    folder = Path(folder)
    for old in folder.glob("*.safetensors*"):
        old.unlink()
    if files == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    homes = {name: f"model-{i % files + 1:05}-of-{files:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file, {"format": "pt"})
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def edit_config(folder, drop=(), **changes):
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.unlink()  # it may be a link into the hub's cache
    _write_json(path, {key: value for key, value in config.items() if key not in drop})


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=2))


def _random_tensors(config, seed):
    generator = torch.Generator().manual_seed(seed)
    family, hidden, vocab_size = config["model_type"], config["hidden_size"], config["vocab_size"]
    dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    query, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    num_experts = config.get("num_local_experts") or config.get("num_experts") or 0
    tensors = {}

    def add(name, *shape, std, mean=0.0):
        values = torch.randn(shape, generator=generator) * std + mean
        tensors[name] = values.to(getattr(torch, config["torch_dtype"]))

    def linear(name, rows, columns, gain=1.0, bias=False):
        add(f"{name}.weight", rows, columns, std=gain * columns**-0.5)
        if bias:
            add(f"{name}.bias", rows, std=0.5)

    def mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
            linear(f"{prefix}.{name}", *shape, bias=config.get("mlp_bias"))

    add("model.embed_tokens.weight", vocab_size, hidden, std=2.5 * hidden**-0.5)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            add(f"{layer}.{norm}.weight", hidden, std=0.2, mean=1.0)
        for name, rows, gain in [("q_proj", query, 1.4), ("k_proj", kv, 1.4), ("v_proj", kv, 1.0)]:
            linear(f"{layer}.self_attn.{name}", rows, hidden, gain, family == "qwen2" or config.get("attention_bias"))
        linear(f"{layer}.self_attn.o_proj", hidden, query, bias=config.get("attention_bias"))
        if family.startswith("qwen3"):
            for norm in ("q_norm", "k_norm"):
                add(f"{layer}.self_attn.{norm}.weight", dim, std=0.3, mean=1.4)

        dense = index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1)
        if dense or not num_experts:
            mlp(f"{layer}.mlp", config["intermediate_size"])
        elif family == "mixtral":
            linear(f"{layer}.block_sparse_moe.gate", num_experts, hidden)
            for expert in range(num_experts):
                mlp(f"{layer}.block_sparse_moe.experts.{expert}", config["intermediate_size"], ("w1", "w3", "w2"))
        else:
            linear(f"{layer}.mlp.gate", num_experts, hidden)
            for expert in range(num_experts):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    add("model.norm.weight", hidden, std=0.2, mean=1.0)
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocab_size, hidden, gain=2.5)
        # A logit of zero is never the best and seldom drawn, so answers run to the length that a test asks for.
        tensors["lm_head.weight"][: len(SPECIAL_TOKENS)] = 0
    return tensors


def _copy_real_tokenizer(folder):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(hf_hub_download(REAL_MODEL, name, revision=REAL_REVISION), folder / name)


def write_tokenizer(folder, kind, vocab_size, special_tokens):
    """A BPE tokenizer with every byte, filled up with all short runs of letters and spaces."""
    if kind == "sentencepiece":
        space, singles = "▁", [*(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    else:
        space, singles = "Ġ", sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = string.ascii_lowercase
    words = (
        first + "".join(rest)
        for length in itertools.count()
        for first in space + letters
        for rest in itertools.product(letters, repeat=length)
    )
    pieces = [*special_tokens, *singles]
    pieces += itertools.islice(
        (word for word in words if len(word) > 1 or word not in singles), vocab_size - len(pieces)
    )
    merges = [(piece[:-1], piece[-1]) for piece in pieces[len(special_tokens) + len(singles) :] if len(piece) > 1]
    vocab = {piece: index for index, piece in enumerate(pieces)}

    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=kind == "sentencepiece"))
    tokenizer.add_special_tokens(special_tokens)
    if kind == "sentencepiece":
        bos = special_tokens[1]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 1)])
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"bos_token": special_tokens[1], "eos_token": special_tokens[2], "chat_template": CHAT_TEMPLATE}
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **settings})
