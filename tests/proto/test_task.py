"""What a model does, as its config and sentence-transformers' files say."""

import json
from dataclasses import replace

import pytest

from lockstep.launcher.cli import checks
from lockstep.launcher.cli.flags import Flags
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source.task import Task, read_task
from tests.support.poolers import ANSWERS, HIDDEN, POOLERS, dense, pooling, write_modules, write_pooler

BERT = {"model_type": "bert", "architectures": ["BertModel"]}
QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
SCORER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
TRANSFORMER, PIPELINE = "sentence_bert_config", "config_sentence_transformers"


def task_of(folder, model_id="tiny", **overrides):
    return read_task(ModelSettings(model_id=model_id, path=str(folder), config_overrides=overrides))


def written(folder, config, *modules, **files):
    if modules:
        write_modules(folder, modules)
    for name, values in {"config": config, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (QWEN, {"kind": "generate"}),
        ({"model_type": "llama"}, {"kind": "generate"}),
        (BERT, {"kind": "embed", "encoder": True, "pooling": ("mean",), "normalize": False}),
        ({"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"]}, {"pooling": ("lasttoken",)}),
        (SCORER, {"kind": "classify", "labels": ("LABEL_0", "LABEL_1"), "activation": "softmax", "pad_id": None}),
        (SCORER | {"id2label": {"1": "b", "0": "a"}}, {"labels": ("a", "b")}),
        (SCORER | {"problem_type": "multi_label_classification"}, {"activation": "sigmoid"}),
        (SCORER | {"problem_type": "regression"}, {"activation": "identity"}),
        (SCORER | {"num_labels": 1}, {"activation": "sigmoid"}),
        (
            SCORER | {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
            {"activation": "identity"},
        ),
        (QWEN | {"architectures": ["Qwen3ForSequenceClassification"], "pad_token_id": 7}, {"pad_id": 7}),
        (QWEN | {"classifier_from_token": ["no", "yes"]}, {"answers": ("yes", "no"), "chat": True}),
    ],
)
def test_a_config_alone(tmp_path, config, expected):
    assert expected.items() <= vars(task_of(written(tmp_path, config))).items()


def test_qwen3s_first_rerankers_are_known_by_name_and_can_still_generate(tmp_path):
    folder, name = written(tmp_path, QWEN), "Qwen/Qwen3-Reranker-0.6B"
    assert task_of(folder, name).answers == ("yes", "no")
    assert task_of(folder, name, architectures=["Qwen3ForCausalLM"]) == Task()


def test_the_settings_for_text(tmp_path):
    files = {
        TRANSFORMER: {"max_seq_length": 77, "do_lower_case": True},
        PIPELINE: {"prompts": {"query": "q: ", "document": None}, "default_prompt_name": "query", "truncate_dim": 8},
        "tokenizer_config": {"model_max_length": 512},
    }
    task = task_of(written(tmp_path, BERT, pooling("mean", "cls", include_prompt=False), **files))
    assert task == Task(
        kind="embed",
        encoder=True,
        prompts={"query": "q: ", "document": ""},
        default_prompt="query",
        include_prompt=False,
        lower_case=True,
        max_tokens=77,
        pooling=("cls", "mean"),
        dimensions=8,
    )


@pytest.mark.parametrize(
    "name", ["bert-every-pooling", "roberta-layers", "bert-reranker", "modernbert-dense-scores", "qwen3-answers"]
)
def test_what_sentence_transformers_saves_today_reads_as_the_older_files_do(tmp_path, name):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    old, new = write_pooler(tmp_path / "old", POOLERS[name]), tmp_path / "new"
    scores = (task := task_of(old)).kind == "classify"
    if POOLERS[name].modules:
        (old / f"{PIPELINE}.json").write_text(json.dumps({"model_type": "CrossEncoder"} if scores else {}))
    if task.answers:
        (old / f"{TRANSFORMER}.json").write_text(json.dumps({"transformer_task": "text-generation"}))
    model = (CrossEncoder if scores else SentenceTransformer)(str(old), device="cpu")
    model.max_seq_length = 99
    model.save(str(new), create_model_card=False)
    assert "sentence_transformers.models." not in (new / "modules.json").read_text()
    # Where it has no settings yet, it takes up the tokenizer's chat template.
    assert replace(task_of(new), prompts={}) == replace(task, max_tokens=99, chat=not POOLERS[name].modules)


@pytest.mark.parametrize(
    ("config", "modules", "files", "message"),
    [
        (BERT | {"architectures": ["BertForTokenClassification"]}, [], {}, "'BertForTokenClassification' is not"),
        (QWEN | {"architectures": ["Qwen3ForRewardModel"]}, [], {}, "'Qwen3ForRewardModel' is not supported"),
        (QWEN | {"auto_map": {"AutoModel": "own.Model"}}, [pooling("lasttoken")], {}, "code of its own"),
        (QWEN, [pooling("mean")], {}, "pools a decoder by mean"),
        (BERT, [pooling(pooling_mode="median")], {}, 'pooling_mode in .*1_Pooling/config.json is "median"'),
        (BERT, [pooling("mean"), ("Router", {})], {}, "has Router after the pooling"),
        (BERT, [dense(HIDDEN, 8, "Identity")], {}, "has Dense after the transformer"),
        (BERT, [ANSWERS], {}, "has LogitScore after the transformer"),
        (BERT, [("Pooling", None)], {}, "lacks 1_Pooling/config.json"),
        (BERT, [pooling("mean"), dense(HIDDEN, 8, "Tanh", use_residual=True)], {}, "use_residual in"),
        (BERT, [pooling("mean")], {TRANSFORMER: {"query_length": 32}}, "query_length in .*sentence_bert_config"),
        (BERT, [pooling("mean")], {TRANSFORMER: {"config_args": {"num_hidden_layers": 1}}}, "num_hidden_layers in"),
        (BERT, [pooling("mean")], {PIPELINE: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        (BERT, [pooling("mean")], {PIPELINE: {"default_prompt_name": "query"}}, "one of its prompts"),
        (BERT, [], {"modules": [{"type": "Pooling", "path": "../up"}]}, "must list modules"),
        (BERT, [], {"modules": [{"type": "own.Transformer", "path": ""}]}, "has own.Transformer as the first"),
        (SCORER | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, [], {}, "activation_fn in"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, config, modules, files, message):
    with pytest.raises(StartupError, match=message):
        task_of(written(tmp_path, config, *modules, **files))


@pytest.mark.parametrize("name", ["speculate", "draft_model", "lora_adapters", "update_dir", "kv_cache_dtype"])
def test_a_flag_that_cannot_apply_is_refused(name):
    flags = Flags(model_id="tiny", sources={name: name.upper()}, **{name: 1})
    checks.check_task(flags, Task())
    with pytest.raises(StartupError, match=f"{name.upper()} is refused: tiny embeds text"):
        checks.check_task(flags, Task(kind="embed", encoder=True))
