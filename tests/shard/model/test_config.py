import inspect
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import resolve_config
from lockstep.shard.model.blocks.attention import split_heads
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.families.table import FAMILIES
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.partition import Partition, groups_of
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.families import MODELS, tiny_config
from tests.support.local_model import read_config

SIZES = {"vocab_size": 32016, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 30}
MAMBA_LAYERS = {"layer_types": ["attention", "mamba"] * 15}


def bare_config(folder, model_type="llama", **values):
    config = {"model_type": model_type, "num_attention_heads": 64, **SIZES, **values}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"])
def test_keys_that_are_left_out_have_transformers_defaults(tmp_path, family, windowed):
    from transformers import AutoConfig

    bare_config(tmp_path, family, **({"use_sliding_window": True} if windowed else {}))
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path)
    attention, experts = ours.layers[0].mixer, ours.layers[0].mlp
    assert attention.num_kv_heads == theirs.num_key_value_heads
    assert attention.head_dim == (getattr(theirs, "head_dim", None) or 128)
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.norm.eps == theirs.rms_norm_eps
    assert attention.rope.base == theirs.rope_parameters["rope_theta"]
    assert ours.tied == theirs.tie_word_embeddings
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 30
    window = getattr(theirs, "sliding_window", None)
    assert tuple(layer.mixer.window for layer in ours.layers) == tuple(
        window if kind == "sliding_attention" else None for kind in kinds
    )
    if hasattr(theirs, "num_experts"):
        assert (experts.num_experts, experts.per_token) == (theirs.num_experts, theirs.num_experts_per_tok)
        assert experts.width == getattr(theirs, "moe_intermediate_size", theirs.intermediate_size)
        assert experts.routing.normalize == getattr(theirs, "norm_topk_prob", True)


OLD = {"torch_dtype": "float16", "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}
NEW = {"dtype": "float16", "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500000}}


@pytest.mark.parametrize("stored", [OLD, NEW])
def test_an_override_in_either_spelling_reaches_a_config_in_either(tmp_path, stored):
    def read(overrides):
        return read_config(bare_config(tmp_path, **stored), config_overrides=overrides)

    def rope(overrides):
        return read(overrides).layers[0].mixer.rope

    for key in ("rope_theta", "rope_parameters.rope_theta"):
        assert (rope({key: 1e6}).base, rope({key: 1e6}).factor) == (1e6, 2)
    for name in ("rope_scaling", "rope_parameters"):
        assert rope({f"{name}.factor": 8}).factor == 8
        assert rope({f"{name}.type": "yarn"}).kind == rope({f"{name}.rope_type": "yarn"}).kind == "yarn"
        for scaling, kind in [(None, "default"), ({"type": "dynamic", "factor": 3}, "dynamic")]:
            assert (rope({name: scaling}).kind, rope({name: scaling}).base) == (kind, 5e5)
    assert read({"dtype": "float32"}).dtype == read({"torch_dtype": "float32"}).dtype == torch.float32


def test_overrides_reach_a_multimodal_models_text_and_each_of_its_ropes(tmp_path, caplog):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {"num_hidden_layers": 6}}))
    overrides = {"rope_scaling": {"type": "linear", "factor": 8}, "rope_parameters.sliding_attention.rope_theta": 50}
    overrides |= {"sliding_window": 9, "text_config.sliding_window_pattern": 3}
    config = read_config(tmp_path, config_overrides=overrides)
    assert [(each.mixer.rope.kind, each.mixer.rope.base) for each in config.layers[1:3]] == [
        ("default", 50),
        ("linear", 1e6),
    ]
    assert [layer.mixer.window for layer in config.layers] == [9, 9, None] * 2
    assert config.max_positions == 131072 and not caplog.records


def test_dotted_overrides_make_the_objects_they_need(tmp_path):
    bare_config(tmp_path, rope_scaling=None)
    config = read_config(tmp_path, config_overrides={"rope_scaling.type": "linear", "rope_scaling.factor": 2})
    assert config.max_positions == 4096
    with pytest.raises(StartupError, match=r"cannot set hidden_size\.x: hidden_size is not an object"):
        read_config(tmp_path, config_overrides={"hidden_size.x": 1})


def test_an_override_without_effect_is_warned_about(tmp_path, caplog):
    overrides = {"rope_tehta": 5, "sliding_window": 8, "rope_theta": 5, "eos_token_id": 7, "torch_dtype": "float16"}
    read_config(bare_config(tmp_path), config_overrides=overrides | {"bos_token_id": 3})
    assert [record.args[0] for record in caplog.records] == ["bos_token_id", "rope_tehta", "sliding_window"]


@pytest.mark.parametrize("value", [32016, -1, "</s>", [2, 1.5]])
def test_an_end_token_that_the_model_cannot_write_is_refused(tmp_path, value):
    with pytest.raises(StartupError, match=r"eos_token_id .* must be a token id below 32016"):
        read_config(bare_config(tmp_path), config_overrides={"eos_token_id": value})


def test_the_digest_follows_what_decides_the_bits_and_nothing_else(tmp_path):
    digest = read_config(bare_config(tmp_path, **NEW)).digest
    bare_config(tmp_path, **OLD, transformers_version="4.31", max_position_embeddings=99)
    assert read_config(tmp_path).digest == digest
    edits = [{"rope_theta": 1e6}, {"rope_scaling.factor": 3}, {"rms_norm_eps": 1e-5}, {"tie_word_embeddings": True}]
    changes = [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "fp8"}]
    changes += [{"config_overrides": edit} for edit in edits]
    assert len({digest, *(read_config(tmp_path, **change).digest for change in changes)}) == len(changes) + 1


def test_without_a_dtype_in_the_config_the_weights_decide(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300, torch_dtype="float16")
    edit_config(folder, drop=["torch_dtype"])
    assert read_config(folder).dtype == torch.float16
    (folder / "model.safetensors").unlink()
    assert read_config(folder).dtype == torch.bfloat16


def test_a_config_saved_on_windows(tmp_path):
    config, path = read_config(bare_config(tmp_path)), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert read_config(tmp_path) == config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "rwkv"}, "'rwkv' is not supported.*gemma, gemma2"),
        ({"model_type": "falcon_mamba"}, "'falcon_mamba' has Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"] * 30}, "at least one full_attention"),
        ({"model_type": "granitemoehybrid", "time_step_limit": [2, 1], **MAMBA_LAYERS}, "time_step_limit"),
        ({"model_type": "granitemoehybrid", "mamba_n_groups": 3, **MAMBA_LAYERS}, "mamba_n_groups"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-"}, "at least one full_attention"),
        ({"model_type": "bamba"}, "attn_layer_indices"),
        ({"model_type": "llama4", "vision_config": {"a": 1}}, "'llama4' is Llama 4"),
        ({"model_type": "t5"}, "'t5' has another kind of encoder"),
        ({"model_type": "deberta-v2"}, "'deberta-v2' has another kind of encoder"),
        ({"model_type": "idefics2", "vision_config": {"a": 1}}, "'idefics2' reads images"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "do_layer_norm_before is false .* not supported"),
        ({"model_type": "mpt", "attn_config": {"qk_ln": True}}, r"attn_config\.qk_ln is true .* not supported"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 28}, "num_kv_shared_layers"),
        ({"model_type": "gemma3", "text_config": []}, "text_config .* must be an object"),
        ({"model_type": ["llama"]}, "model_type .* must be a string"),
        ({"model_type": None}, "model_type .* is missing"),
        ({"architectures": ["LlamaForTokenClassification"]}, "'LlamaForTokenClassification' is not supported"),
        ({"hidden_act": "mish"}, 'hidden_act .* is "mish", but must be silu'),
        ({"hidden_size": None}, "cannot read .*hidden_size.* got NoneType"),
        ({"hidden_size": "8192"}, "cannot read .*hidden_size.* expected int"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* from 1 to 1024"),
        ({"num_attention_heads": 0}, "num_attention_heads .* is 0"),
        ({"num_key_value_heads": 5}, "num_key_value_heads .* divisor of the 64"),
        ({"head_dim": 514}, "head_dim .* at most 512"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps .*NaN"),
        ({"tie_word_embeddings": "yes"}, "cannot read .*tie_word_embeddings.* expected bool"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok .* at most the 8 experts"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"]}, "layer_types"),
    ],
)
def test_a_bad_value_is_named(tmp_path, values, message):
    with pytest.raises(StartupError, match=message):
        read_config(bare_config(tmp_path, **values))


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (9, 3), (15, 5), (28, 4), (32, 32), (64, 8)])
def test_every_shard_count_tiles_the_model(tmp_path, heads, kv_heads):
    config = read_config(bare_config(tmp_path, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=64))
    for shards in range(1, heads + 1):
        ranks = [
            Blueprint(replace(config, layers=config.layers[:1]), Partition(rank, shards)) for rank in range(shards)
        ]
        assert max(rank.decoder.last.mixer.heads.kv for rank in ranks) == -(-kv_heads // shards)
        for rank in ranks:
            queries = split_heads(config.layers[0].mixer, rank.partition)
            hidden, vocab = rank.decoder.residual.columns, rank.head.projection.out.split
            for split, width in [(queries, heads), (hidden, 8192), (vocab, 32016)]:
                assert split.own and (len(split.cuts), split.cuts[0], split.total) == (shards + 1, 0, width)
            assert hidden.own.start % 32 == vocab.own.start % 32 == 0
            own, held = rank.decoder.last.mixer.heads, groups_of(queries.own, heads // kv_heads)
            read = [held[(head + own.offset) // own.group] for head in range(own.query)]
            assert read == [head * kv_heads // heads for head in queries.own]
    with pytest.raises(StartupError, match=f"{heads} attention heads, too few for {heads + 1} shards"):
        Blueprint(config, Partition(0, heads + 1))


def saved_config(folder, name, **stray):
    (folder / "config.json").write_text(json.dumps(tiny_config(name).to_dict() | stray))
    return folder


@pytest.mark.parametrize("name", ["gpt_neox", "bloom", "gpt2", "gpt_bigcode", "gptj", "opt", "mpt"])
def test_stray_sizes_of_heads_change_nothing(tmp_path, name):
    plain = read_config(saved_config(tmp_path, name))
    assert read_config(saved_config(tmp_path, name, num_key_value_heads=2, head_dim=8)) == plain


@pytest.mark.parametrize("name", MODELS)
def test_a_family_reads_only_keys_that_transformers_names_for_it(tmp_path, name, monkeypatch):
    """`require` only refuses. A user may give any model a limit on positions, and transformers has no MTP head."""
    monkeypatch.setattr(Config, "require", lambda *_: None)
    stored = tiny_config(name)
    derived = {"rope_scaling": getattr(stored, "rope_parameters", {}), "text_eos_token_id": 0}  # by `load_config`
    config = Config(resolve_config(stored.to_dict()) | derived, None, None)
    FAMILIES[config.family](config)
    source = "".join(path.read_text() for path in Path(inspect.getfile(type(stored))).parent.glob("*.py"))
    unknown = {key for key in config.asked if not re.search(rf"\b{key}\b", source)}
    assert unknown <= {*derived, "max_position_embeddings", "mtp_num_hidden_layers", "num_nextn_predict_layers"}
