"""Layers that keep less than every token, recurrent or windowed, and drafts from a model: the same bits as ever."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.promise.answers import SEEDED, SMALL_FLAGS, add_mtp_head, ask, ask_all, random_ids, wait_for_drafts
from tests.support.checkpoints import read_tensors
from tests.support.families import FULL, LINEAR, SLIDING, write_family
from tests.support.server import LAUNCHER, Server, wait_until

STEM = random_ids(300, 0)
# At the higher temperature the shared noise decides, so even a random drafter is right often enough to go on.
REQUESTS = [
    (
        STEM[: 37 * seed + 20] + random_ids(seed, seed),
        70,
        {**SEEDED, "seed": seed, "temperature": 0.9 if seed % 2 else 20},
    )
    for seed in range(8)
]
REPEATING = (STEM[:30], 60, {"logit_bias": {"101": 100}})
DRAFTED, KEPT = "lockstep_draft_tokens_total", "lockstep_accepted_draft_tokens_total"


@pytest.fixture(
    scope="module", params=["qwen3_5_text", "gemma3_text", "lfm2", pytest.param("lfm3", marks=pytest.mark.soak)]
)
def model(request, tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("model"), request.param, max_position_embeddings=2048)
    if "qwen" in request.param:
        add_mtp_head(folder)
    return folder


@pytest.fixture(scope="module")
def alone(model):
    with Server(model, *SMALL_FLAGS, "--speculate", 0, env={"PREFIX_CACHING": 0}) as server:
        return ask_all(server, [*REQUESTS, REPEATING], clients=1)


@pytest.mark.stress
def test_load_chunks_the_cache_preemption_drafts_and_failover_change_no_bit(model, alone):
    flags = ("--num-replicas", 2, "--speculate", 3, "--max-batch-prefill-tokens", 47, "--max-batch-total-tokens", 400)
    with Server(model, *SMALL_FLAGS, *flags) as server, ThreadPoolExecutor() as pool:
        assert ask(server, *REPEATING[:2], **REPEATING[2]) == alone[-1]
        assert ask_all(server, REQUESTS * 2, clients=16) == alone[:-1] * 2
        steps = server.metric("tgi_batch_inference_count")
        crowd = pool.submit(ask_all, server, REQUESTS * 2, 16)
        wait_until(lambda: server.metric("tgi_batch_inference_count") > steps + 40)
        os.kill(server.shard_pids(0)[0], signal.SIGKILL)
        assert crowd.result() == alone[:-1] * 2
        for name in (
            KEPT,
            "lockstep_preemptions_total",
            "lockstep_cached_prompt_tokens_total",
            "lockstep_resumed_requests_total",
        ):
            assert server.metric(name), name


@pytest.mark.stress
def test_a_draft_model_or_an_mtp_head_changes_no_bit_and_a_second_turn_is_cached(model, alone, tmp_path):
    mtp = "mtp.fc.weight" in read_tensors(model)
    draft = "mtp" if mtp else model
    if recurrent := "model.embedding_norm.weight" in read_tensors(model):  # which cannot draft for itself
        draft = write_family(tmp_path, "gemma", max_position_embeddings=2048)
    with Server(model, *SMALL_FLAGS, "--num-shard", 2, "--speculate", 4, "--draft-model", draft) as server:
        for clients in (1, 3):
            assert ask_all(server, REQUESTS, clients) == alone[:-1]
        assert server.metric(DRAFTED) > 20 and (mtp or recurrent or server.metric(KEPT) > 0.7 * server.metric(DRAFTED))

        history = STEM[::-1] + ask(server, STEM[::-1], 300).ids
        assert ask(server, history + random_ids(20, 1), 1).cached_tokens >= len(history) - 256


def test_an_mtp_head_drafts_by_default_if_the_checkpoint_has_its_tensors(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": [LINEAR, FULL] * 3}  # so that the head is a small part
    model = write_family(tmp_path, "qwen3_5_text", max_position_embeddings=2048, **layers)
    with Server(model, *SMALL_FLAGS) as server:
        assert "the MTP head" not in server.log()
        alone = ask_all(server, REQUESTS[:3], 1)
    # A launch whose cache must shrink beside other tests' gives up its drafter first.
    with Server(add_mtp_head(model), *SMALL_FLAGS, "--max-batch-total-tokens", 8192) as server:
        assert "the MTP head" in server.log()
        wait_for_drafts(server, "mtp", temperature=20)
        assert ask_all(server, REQUESTS[:3], 1) == alone


def test_the_models_own_copy_drafts_through_windows_and_is_refused_with_recurrent_layers(model, alone):
    server = Server(model, *SMALL_FLAGS, "--speculate", 4, "--draft-model", "self")
    if "gemma" not in (model / "config.json").read_text():
        assert server.start().wait() and "--draft-model self does not work with recurrent layers" in server.log()
        return
    with server:
        assert "windowed KV" in server.log()
        wait_for_drafts(server)
        for clients in (1, 3):
            assert ask_all(server, REQUESTS, clients) == alone[:-1]


@pytest.mark.parametrize(("family", "sizes"), [("gemma", (320, 300)), ("olmo2", (300, 333))])
def test_a_draft_model_with_other_padding_drafts_and_changes_no_bit(tmp_path, family, sizes):
    model, draft = (write_family(tmp_path / str(size), family, vocab_size=size) for size in sizes)  # equal rows
    last = sizes[0] - 1  # in a prompt, a bias and a reply
    requests = [(STEM[:20], 40, {}), ([last, 5, 6], 40, {**SEEDED, "logit_bias": {str(last): 6}})]
    with Server(model, *SMALL_FLAGS, "--speculate", 0) as server:
        alone = ask_all(server, requests, 1)
    with Server(model, *SMALL_FLAGS, "--speculate", 4, "--draft-model", draft) as server:
        assert ask_all(server, requests, 1) == alone
        assert server.metric(KEPT) > 0.5 * server.metric(DRAFTED) > 10


def test_a_draft_model_of_another_vocabulary_is_refused_by_name(tmp_path):
    small = write_family(tmp_path / "small", "gemma")
    renamed = shutil.copytree(small, tmp_path / "renamed")
    (renamed / "tokenizer.json").write_text((small / "tokenizer.json").read_text().replace('"!"', '"!?"'))
    for model, draft, complaint in (
        (small, renamed, "another vocabulary"),
        (small, "mtp", "needs an MTP head"),
    ):
        server = Server(model, "--speculate", 2, "--draft-model", draft).start()
        assert server.wait() == 1 and complaint in server.log(), server.log()


def test_a_long_sequence_of_gemma_3s_shape_holds_under_a_third_of_its_kv(tmp_path):
    sizes = {
        "num_hidden_layers": 48,
        "hidden_size": 3840,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
    }

    def sequence_bytes(pattern):
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": "gemma3_text", **sizes, "layer_types": pattern * 8})
        )
        command = [
            LAUNCHER.with_name("lockstep"),
            "plan",
            tmp_path,
            "--device-memory",
            "H100",
            "--max-total-tokens",
            "32000",
            "--json",
        ]
        return json.loads(subprocess.check_output(command))["sequence_bytes"]

    assert sequence_bytes([SLIDING] * 5 + [FULL]) < sequence_bytes([FULL] * 6) / 3
