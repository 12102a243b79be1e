"""Weights and adapters that change while serving. Every answer is that of the weights which its fingerprint names."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.promise.answers import SMALL_FLAGS, body_for, random_ids, write_small_model
from tests.support.adapters import write_adapter
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.local_model import their_model
from tests.support.server import Server, wait_until

PROMPT = random_ids(50, 0)
KEY = {"authorization": "Bearer key"}
FLAGS = (*SMALL_FLAGS, "--dtype", "bfloat16")


def answer(server, model="tgi", headers=None):
    """The fingerprint, and what came with it."""
    response = server.post("/v1/completions", body_for(PROMPT, 40, {"model": model}), headers=KEY | (headers or {}))
    assert response.status_code == 200, response.text
    return response.json()["system_fingerprint"], response.json()["choices"][0]["logprobs"]["token_logprobs"]


def change(server, path, **body):
    return server.post(path, {key: str(value) for key, value in body.items()}, headers=KEY)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("updates")
    write_small_model(root / "0")
    second = write_small_model(tmp_path_factory.mktemp("second"), seed=1)
    their_model(second).save_pretrained(shutil.copytree(second, root / "1"))  # in float32, with its config respelt
    for name in "ab":
        write_adapter(root / name, root / "0")
    return root


@pytest.fixture(scope="module")
def fresh(root):
    """What fresh launches answer, by their weights and their adapter."""
    answers = {}
    for weights in "01":
        with Server(root / weights, *FLAGS, "--lora-adapters", f"a={root / 'a'},b={root / 'b'}") as server:
            answers |= {(weights, name): answer(server, name) for name in ("tgi", "a", "b")}
    assert len(dict(answers.values())) == len(answers)
    return answers


@pytest.fixture(scope="module")
def server(root):
    with Server(root / "0", *FLAGS, "--update-dir", root, "--num-replicas", 2, "--api-key", "key") as server:
        yield server


def change_under_load(server, fresh, rounds, kill_every):
    """Returns the summed PSS after each round."""
    expected, seen, sizes, done = dict(fresh.values()), set(), [], threading.Event()

    def keep_asking(model):
        while not done.is_set():
            fingerprint, logprobs = answer(server, model)
            assert logprobs == expected[fingerprint]
            seen.add(fingerprint)

    assert change(server, "/v1/load_lora_adapter", lora_name="policy", lora_path="a").ok
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, model) for model in ("tgi", "policy", "policy")]
        try:
            for number in range(1, rounds + 1):
                weights, adapter = "01"[number % 2], "ab"[number // 2 % 2]
                if killed := number % kill_every == 0:
                    os.kill(server.shard_pids(0)[0], signal.SIGKILL)
                assert (
                    change(server, "/update_weights", weight_dir=weights).json()["system_fingerprint"]
                    == fresh[weights, "tgi"][0]
                )
                assert change(server, "/v1/load_lora_adapter", lora_name="policy", lora_path=adapter).ok
                if killed:
                    wait_until(
                        lambda: (
                            server.post("/v1/completions", body_for([5], 1, {}), headers=KEY | {"x-replica": "0"}).ok
                        )
                    )
                for replica in "01":
                    assert answer(server, "policy", {"x-replica": replica}) == fresh[weights, adapter]
                sizes.append(server.summed_pss())
        finally:
            done.set()
        for client in clients:
            client.result()
    assert len(seen) > 3
    return sizes


def test_answers_under_load_and_on_a_restarted_replica_are_a_fresh_launchs(server, fresh):
    change_under_load(server, fresh, rounds=4, kill_every=3)


@pytest.mark.soak
def test_memory_stays_flat_through_many_updates(server, fresh):
    sizes = change_under_load(server, fresh, rounds=200, kill_every=25)
    assert max(sizes[-20:]) < max(sizes[20:40]) + (32 << 20)


def test_a_bad_folder_is_refused_and_the_old_weights_serve_on(server, root, tmp_path):
    before, outside = answer(server), write_small_model(tmp_path / "outside", seed=2)
    (root / "link").symlink_to(outside)
    (root / "linked files").mkdir()
    (root / "linked files/model.safetensors").symlink_to(outside / "model.safetensors")
    tensors = read_tensors(outside)
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] = torch.nan
    write_tensors(shutil.copytree(outside, root / "nan"), tensors)
    edit_config(shutil.copytree(outside, root / "rope"), rope_theta=500.0)
    escapes = (outside, os.path.relpath(outside, root), "link", "linked files")
    faults = {
        "nan": "not finite",
        "rope": "differs from the launch's in its layers",
        "none": "cannot read",
        "a": "has no tensor",
    }
    for folder, complaint in (dict.fromkeys(escapes, "outside --update-dir") | faults).items():
        response = change(server, "/update_weights", weight_dir=folder)
        assert response.status_code == 422 and complaint in response.text, (folder, response.text)
    assert "outside --update-dir" in change(server, "/v1/load_lora_adapter", lora_name="x", lora_path="link").text
    assert server.post("/update_weights", {"weight_dir": "1"}).status_code == server.post("/pause").status_code == 401
    assert answer(server) == before


def test_adapters_come_and_go_within_their_room(server, root):
    write_adapter(root / "wide", root / "0", r=17)
    change(server, "/v1/unload_lora_adapter", lora_name="policy")
    assert "--max-lora-rank 17" in change(server, "/v1/load_lora_adapter", lora_name="x", lora_path="wide").text
    assert all(change(server, "/v1/load_lora_adapter", lora_name=name, lora_path="a").ok for name in "xy")
    assert "--max-loras" in change(server, "/v1/load_lora_adapter", lora_name="z", lora_path="a").text
    assert answer(server, "x") == answer(server, "y")
    assert [change(server, "/v1/unload_lora_adapter", lora_name=name).status_code for name in "xxy"] == [200, 404, 200]
    assert server.post("/v1/completions", body_for(PROMPT, 1, {"model": "x"}), headers=KEY).status_code == 404


def test_a_request_that_comes_during_a_pause_gets_the_weights_after_it(server, fresh):
    assert change(server, "/update_weights", weight_dir="0").ok
    assert server.post("/pause?mode=keep&clear_cache=false", headers=KEY).ok
    with ThreadPoolExecutor() as pool:
        held = pool.submit(answer, server)
        wait_until(lambda: server.metric("lockstep_held_bytes") > 8000)
        assert change(server, "/update_weights", weight_dir="1").ok and not held.done()
        assert server.post("/resume", headers=KEY).ok
        assert held.result() == fresh["1", "tgi"]
