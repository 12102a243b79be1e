"""LoRA: PEFT's answers, and in a mixed batch the bits that each request has alone."""

import hashlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep.proto.client import Client
from tests.golden.models import Model, write_model
from tests.golden.test_golden import assert_golden
from tests.promise.answers import SEEDED, SMALL_FLAGS, ask, ask_all, random_ids
from tests.support.adapters import write_adapter
from tests.support.families import write_family
from tests.support.server import Server, wait_until

ADAPTERS = {
    "all": {},
    "patterns": {
        "r": 20,
        "use_rslora": True,
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {r"layers\.1\..*up_proj": 40},
    },
    "few": {"target_modules": ["v_proj", "up_proj", "lm_head"]},
}
PROMPT = random_ids(40, 0)


def listing(folder, names):
    return ("--lora-adapters", ",".join(f"{name}={folder / name}" for name in names))


def assert_matches(server, name, peft_model):
    with torch.inference_mode():
        expected = peft_model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    ours, plain = (torch.tensor(ask(server, PROMPT, 1, echo=True, model=each).logprobs[1:-1]) for each in (name, "tgi"))
    torch.testing.assert_close(ours, expected, atol=0.02, rtol=0)
    assert (plain - expected).abs().max() > 0.2
    return hashlib.sha256(ours.numpy().tobytes()).hexdigest()[:16]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def model(folder):
    return write_model(folder / "model", Model("qwen2", config={"tie_word_embeddings": True}))


@pytest.fixture(scope="module")
def peft_models(folder, model):
    models = {name: write_adapter(folder / name, model, **options) for name, options in ADAPTERS.items()}
    models["patterns"].save_pretrained(folder / "patterns", save_embedding_layers=True)
    return models


@pytest.fixture(scope="module")
def served(folder, model, peft_models):
    with Server(model, *SMALL_FLAGS, *listing(folder, ADAPTERS), "--grpc-port", 0, "--speculate", 0) as server:
        yield server


def test_adapters_match_peft(served, peft_models):
    assert_golden("lora", {name: assert_matches(served, name, peft_model) for name, peft_model in peft_models.items()})


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "all-linear"),
        ("qwen3_next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"]),
        pytest.param("nemotron_h", ["q_proj", "in_proj", "up_proj", "down_proj"], marks=pytest.mark.soak),
    ],
)
def test_fused_transposed_and_recurrent_modules_match_peft(tmp_path, family, targets):
    model = write_family(tmp_path / "model", family)
    peft_model = write_adapter(tmp_path / "a", model, target_modules=targets)
    with Server(model, *SMALL_FLAGS, *listing(tmp_path, "a"), "--num-shard", 2) as server:
        assert_matches(server, "a", peft_model)


def test_a_mixed_batch_keeps_each_requests_bits_through_preemption_drafts_and_failover(folder, model, served):
    requests = [
        (PROMPT, 90, {**SEEDED, "model": name, "seed": seed}) for seed in range(2) for name in ("tgi", *ADAPTERS)
    ]
    requests.append((PROMPT, 90, {"model": "few", "logit_bias": {"101": 100}}))
    alone = ask_all(served, requests, clients=1)
    assert len({tuple(answer.logprobs) for answer in alone}) == len(requests)
    flags = ("--num-shard", 2, "--num-replicas", 2, "--speculate", 3, "--max-batch-total-tokens", 200)
    room = ("--update-dir", folder, "--max-lora-rank", 48)  # neither the slots nor their padding decide a bit
    with (
        Server(model, *SMALL_FLAGS, *listing(folder, reversed(ADAPTERS)), *flags, *room) as server,
        ThreadPoolExecutor() as pool,
    ):
        crowd = pool.submit(ask_all, server, requests, len(requests))
        wait_until(lambda: server.metric("lockstep_preemptions_total"))
        os.kill(server.shard_pids(0)[1], signal.SIGKILL)
        assert crowd.result() == alone
        assert ask_all(server, requests[-1:], 1) == alone[-1:]
        assert server.metric("lockstep_accepted_draft_tokens_total")
        assert fingerprints(server) == fingerprints(served)


def test_the_model_itself_has_the_bits_of_a_launch_without_adapters(folder, model, peft_models):
    flags = (*SMALL_FLAGS, "--quantize", "int4")
    with Server(model, *flags) as plain, Server(model, *flags, *listing(folder, ["all"])) as server:
        mixed = ask_all(server, [(PROMPT, 60, {"model": name}) for name in ("all", str(model))], 2)
        assert mixed[0] != mixed[1] == ask(plain, PROMPT, 60, model="any name")
        assert fingerprints(server)[str(model)] == fingerprints(plain)[str(model)]


def fingerprints(server):
    return {each["id"]: each["system_fingerprint"] for each in server.get("/v1/models").json()["data"]}


def test_every_api_chooses_an_adapter_and_refuses_an_unknown_name(served, model):
    named, messages = fingerprints(served), [{"role": "user", "content": "Hi"}]
    assert list(named) == [str(model), *ADAPTERS] and len(set(named.values())) == len(named)
    for name, status in (("few", 200), ("other", 404)):
        for path, body in {
            "/generate": {"inputs": "Hi", "parameters": {"adapter_id": name, "max_new_tokens": 1}},
            "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
            "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
            "/v1/responses": {"input": messages, "max_output_tokens": 1},
            "/v1/messages": {"messages": messages, "max_tokens": 1},
            "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 1}},
        }.items():
            response = served.post(path, body | {"model": name})
            assert (response.status_code, response.headers.get("x-system-fingerprint")) == (status, named.get(name)), (
                path
            )
    with Client(f"127.0.0.1:{served.grpc_port}") as client:
        assert client.generate("Hi", adapter_id="all", max_new_tokens=1).finish.system_fingerprint == named["all"]
    assert served.post("/update_weights", {"weight_dir": str(model)}).status_code == 404


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"target_modules": ["embed_tokens"]}, "has the tensor .*embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, "has the tensor .*lm_head.weight, which is not the one in"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(tmp_path, model, options, complaint):
    write_adapter(tmp_path / "a", model, **options)
    server = Server(model, *listing(tmp_path, "a")).start()
    assert server.wait() == 1
    assert re.search(complaint, server.log()), server.log()
