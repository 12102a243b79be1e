"""A shard that embeds or classifies: its tensors' names, its limits and plan, its identity and its checks of a step."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits, ModelSettings
from lockstep.shard import self_test
from lockstep.shard.execution.inputs import MalformedStep
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.planning.planner import make_planner
from lockstep.shard.planning.report import as_json, render
from lockstep.shard.startup import describe
from tests.shard.harness import Loaded, settings_for
from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import their_logits
from tests.support.poolers import (
    HIDDEN,
    NO,
    POOLERS,
    YES,
    Pooler,
    dense,
    fitted,
    inputs,
    pooling,
    their_vectors,
    vectors,
    write_modules,
    write_pooler,
)
from tests.support.server import Server


def load(folder, limits=BatchLimits(), **settings):  # noqa: B008 (it is frozen)
    return Loaded(settings_for(ModelSettings(model_id="tiny", path=str(folder), **settings), limits=limits))


def answer(folder, name, **settings):
    return (
        load(folder, BatchLimits(max_input_tokens=128), **settings)
        .runner()
        .run(build_step(fitted(POOLERS[name], inputs())))
        .vectors
    )


def planned(folder, **limits):
    planner = make_planner(settings_for(folder, limits=BatchLimits(**limits)))
    return planner, planner.plan()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = write_pooler(tmp_path_factory.mktemp("bert"), POOLERS["bert-mean"])
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 100}))
    return folder


def test_a_prefix_and_the_old_names_of_norms_change_nothing(tmp_path):
    folder = write_pooler(tmp_path, POOLERS["bert-mean"])
    expected, tensors = answer(folder, "bert-mean"), read_tensors(folder)
    old = {name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in tensors}
    write_tensors(folder, {f"bert.{old[name]}": tensor for name, tensor in tensors.items()})
    assert answer(folder, "bert-mean") == expected


def test_answers_may_be_named_by_their_tokens(tmp_path):
    folder = write_pooler(tmp_path, POOLERS["qwen3-answers"])
    expected = answer(folder, "qwen3-answers")
    (folder / "modules.json").unlink()
    tokens = {i: token for token, i in json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"].items()}
    assert (
        answer(folder, "qwen3-answers", config_overrides={"classifier_from_token": [tokens[NO], tokens[YES]]})
        == expected
    )
    with pytest.raises(StartupError, match="no token 'perhaps'"):
        load(folder, config_overrides={"classifier_from_token": ["perhaps"]})


def test_a_qwen3_reranker_scores_the_prompt_that_it_was_trained_on(tmp_path):
    folder = write_checkpoint(tmp_path / "Qwen3-Reranker-tiny", "qwen3", vocab_size=300, special_tokens=("yes", "no"))
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a '
        "web search query, retrieve relevant passages that answer the query\n<Query>: Why?\n<Document>: Because."
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    logits = their_logits(folder, torch.tensor(tokenizer.encode(prompt).ids))[-1]
    yes, no = (float(logits[tokenizer.token_to_id(each)]) for each in ("yes", "no"))
    with Server(folder, "--threads", 1) as server:
        (ranked,) = server.call("/rerank", {"query": "Why?", "texts": ["Because."], "raw_scores": True})
    assert ranked["score"] == pytest.approx(yes - no, abs=2e-3)


def test_inputs_within_longropes_original_length_get_its_short_factors(tmp_path):
    pooler, chunks = Pooler("phi3", modules=(pooling("lasttoken"),)), fitted(POOLERS["qwen3-bare"], inputs([64]))
    runner = load(write_pooler(tmp_path, pooler), BatchLimits(max_input_tokens=64), dtype="float32").runner()
    assert vectors([runner.run(build_step(chunks))], 1) == pytest.approx(
        their_vectors(tmp_path, pooler, chunks), abs=1e-4
    )


def test_an_encoder_has_no_cache_and_one_length(bert):
    planner, plan = planned(bert)
    capacity = plan.capacity
    assert (capacity.num_blocks, capacity.max_input_tokens, capacity.max_total_tokens) == (0, 100, 100)
    assert "to embed inputs of up to 100 tokens" in render(planner, plan) and "KV" not in render(planner, plan)
    assert json.loads(as_json(planner, plan))["task"] == "embed"
    assert planned(bert, max_input_tokens=128)[1].capacity.max_total_tokens == 128
    with pytest.raises(StartupError, match="--max-input-tokens is 129, but the model has 128 positions"):
        planned(bert, max_input_tokens=129)
    with pytest.raises(StartupError, match="an encoder takes each input whole"):
        planned(bert, max_batch_prefill_tokens=99)


def test_a_decoder_keeps_no_room_for_an_answer_and_has_no_drafter(tmp_path):
    folder = write_pooler(tmp_path, POOLERS["qwen3-bare"])
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 300}))
    planner, plan = planned(folder, speculate=8, self_draft_if_room=True)
    assert plan.capacity.max_input_tokens == plan.capacity.max_total_tokens == 300 < plan.kv_tokens
    assert not planner.settings.limits.self_draft_if_room


@pytest.mark.parametrize("name", ["roberta-layers", "modernbert-labels", "qwen3-answers"])
def test_the_plan_counts_all_that_is_allocated(tmp_path, monkeypatch, name):
    taken, empty = [], CpuOps.empty
    monkeypatch.setattr(CpuOps, "empty", lambda *given: taken.append(empty(*given)) or taken[-1])
    loaded = load(write_pooler(tmp_path, POOLERS[name]), BatchLimits(max_input_tokens=120, max_batch_total_tokens=2048))
    runner, rows = loaded.runner(), loaded.planner.plan().rows
    runner.run(build_step(fitted(POOLERS[name], inputs())))
    assert sum(each.nbytes for each in taken) == rows["weights"] + rows["workspace"] + rows.get("KV cache", 0)


def test_the_identity_follows_the_pooling_its_weights_and_the_length(tmp_path):
    def identity(limits=BatchLimits(), **settings):  # noqa: B008 (it is frozen)
        loaded = load(folder, limits, **settings)
        return dict(describe(loaded.planner, loaded.device, loaded.weights, loaded.capacity).identity)

    def changed(other):
        return {part for part in first if first[part] != other[part]}

    folder = write_pooler(tmp_path, POOLERS["distilbert-dense"])
    first = identity()
    assert first["arithmetic"] == "integer" and "kv_cache_dtype" not in first
    assert changed(identity(dtype="float32")) == {"arithmetic"}
    assert changed(identity(BatchLimits(max_input_tokens=50))) == {"pooling"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "q: "}}))
    assert changed(identity()) == {"pooling"}
    path = folder / "2_Dense/model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(path).items()}, path)
    assert changed(identity()) == {"pooling", "weights"}


@pytest.mark.parametrize(
    ("name", "config", "modules", "message"),
    [
        ("bert-mean", {"position_embedding_type": "relative_key"}, (), "position_embedding_type is"),
        ("bert-mean", {"is_decoder": True}, (), "is_decoder is true"),
        ("qwen3-bare", {"is_causal": False}, (), "is_causal is false"),
        ("bert-mean", {}, (pooling("mean"), dense(HIDDEN, 8, "Mish")), "2_Dense ends in Mish"),
        ("bert-mean", {}, (pooling("mean", "max"), dense(HIDDEN, 8, "Tanh")), "takes 96 inputs, but is given 192"),
        ("bert-mean", {"architectures": ["BertForSequenceClassification"]}, None, "no tensor classifier.weight"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, name, config, modules, message):
    edit_config(write_pooler(tmp_path, POOLERS[name]), **config)
    if modules is None:
        (tmp_path / "modules.json").unlink()
    elif modules:
        write_modules(tmp_path, modules)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_a_malformed_step_is_refused_and_leaves_nothing_behind(bert):
    runner, good = load(bert).runner(), SyntheticChunk([5, 6, 7], [])
    expected = runner.run(build_step([good])).vectors
    for changes in (
        {"token_ids": [300]},
        {"token_ids": [-1]},
        {"token_ids": [5] * 101},
        {"token_ids": []},
        {"token_types": [2]},
        {"skipped_rows": -1},
    ):
        with pytest.raises(MalformedStep):
            runner.run(build_step([good, replace(good, **changes)]))
    assert runner.run(build_step([replace(good, token_types=[1], skipped_rows=1)])).vectors != expected
    assert runner.run(build_step([good])).vectors == expected


def test_the_self_test_sees_a_vector_that_follows_its_batch(bert):
    loaded = load(bert)
    runner = loaded.runner()
    self_test.run(loaded.planner, runner, None, CpuOps())
    runner.prepare([])
    ops, norm = runner.model.ops, runner.model.ops.add_norm
    ops.add_norm = lambda x, *rest, **options: norm(x.add_(x[:1].clone()), *rest, **options)
    with pytest.raises(StartupError, match="self-test in the model: a neighbour"):
        self_test.run(loaded.planner, runner, None, CpuOps())
