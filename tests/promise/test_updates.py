"""Weights and adapters that change while serving. Every answer is that of the weights which its fingerprint names."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.launcher.helpers import instances
from tests.promise.answers import ENDLESS, SMALL_FLAGS, body_for, random_ids, wait_for_metric, write_small_model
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
    """Returns the launch's own memory after each round."""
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
                sizes.append(server.summed_pss(("Anon", "Shmem")))
        finally:
            done.set()
        for client in clients:
            client.result()
    assert len(seen) > 3
    return sizes


@pytest.mark.stress
def test_answers_under_load_and_on_a_restarted_replica_are_a_fresh_launchs(server, fresh):
    change_under_load(server, fresh, rounds=4, kill_every=3)


@pytest.mark.soak
def test_memory_stays_flat_through_many_updates(server, fresh):
    sizes = change_under_load(server, fresh, rounds=100, kill_every=25)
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
        wait_for_metric(server, "tgi_queue_size", 1)
        assert change(server, "/update_weights", weight_dir="1").ok and not held.done()
        assert server.metric("lockstep_paused") == server.metric("lockstep_held_sequences") == 1
        assert (health := server.get("/health")).ok and health.text == "paused"
        server.wait_for_log("Paused")
        wait_until(lambda: listed(server) == ("paused", fresh["1", "tgi"][0]))
        assert server.post("/resume", headers=KEY).ok
        assert held.result() == fresh["1", "tgi"]
    assert server.metric("lockstep_paused") == server.metric("tgi_queue_size") == 0
    wait_until(lambda: listed(server)[0] == "serving")


def listed(server):
    record = instances()[server.process.pid]
    return record["state"], record["fingerprint"]


def edit_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def test_what_the_router_read_at_launch_must_not_change(server, root, tmp_path):
    def only_config(folder):
        for path in folder.iterdir():
            if path.name not in ("config.json", "model.safetensors"):
                path.unlink()
        edit_config(folder, eos_token_id=101)

    def link_out(folder):
        (tmp_path / "outside").write_text("{{ messages }}")
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        (folder / "chat_template.jinja").symlink_to(tmp_path / "outside")

    lowercase = {"normalizer": {"type": "Lowercase"}}
    edits = [
        ("(eos_token_ids: ", lambda folder: edit_json(folder / "generation_config.json", eos_token_id=101)),
        ("(eos_token_ids: ", only_config),
        ("in temperature", lambda folder: edit_json(folder / "generation_config.json", temperature=0.1)),
        ("(chat_template: ", lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}")),
        ("(tokenizer: ", lambda folder: edit_json(folder / "tokenizer.json", **lowercase)),
        ("max_positions", lambda folder: edit_config(folder, max_position_embeddings=64)),
        ("outside --update-dir", link_out),
    ]
    before = answer(server)
    for number, (complaint, edit) in enumerate(edits):
        edit(folder := shutil.copytree(root / "0", root / f"sibling {number}"))
        response = change(server, "/update_weights", weight_dir=folder)
        assert response.status_code == 422 and complaint in response.text, (number, response.text)
    assert answer(server) == before

    tokenizer = AutoTokenizer.from_pretrained(root / "0")
    tokenizer("A trainer's batch", truncation=True, max_length=2)
    tokenizer.save_pretrained(shutil.copytree(root / "0", root / "respelt"))
    (root / "bare").mkdir()
    shutil.copy(root / "0/model.safetensors", root / "bare")
    for folder in ("respelt", "bare"):
        assert (response := change(server, "/update_weights", weight_dir=folder)).ok, response.text


@contextmanager
def streaming(server, model):
    body = body_for(PROMPT, ENDLESS, {"model": model, "stream": True})
    with server.post("/v1/completions", body, headers=KEY, stream=True) as response:
        lines = response.iter_lines()
        next(lines)
        yield


def change_behind_a_stream(server, model, meanwhile, path, **body):
    """Calls `meanwhile` once the change has been checked, and is waiting."""
    with ThreadPoolExecutor() as pool:
        with streaming(server, model):
            changing, probe = pool.submit(change, server, path, **body), pool.submit(answer, server, model)
            while not server.metric("lockstep_held_sequences"):
                if probe.done():
                    probe = pool.submit(answer, server, model)
            meanwhile()
        return changing.result()


def overwrite(folder, source):
    """In place, and with the times that the file had."""
    for path in folder.glob("*.safetensors"):
        was = path.stat()
        path.write_bytes((source / path.name).read_bytes())
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def test_files_may_change_while_their_load_waits(server, root, fresh):
    losses = server.metric("lockstep_replica_losses_total")
    assert change(server, "/update_weights", weight_dir="0").ok
    assert change(server, "/v1/load_lora_adapter", lora_name="policy", lora_path="a").ok
    folder = shutil.copytree(root / "b", root / "waiting adapter")
    load = {"path": "/v1/load_lora_adapter", "lora_name": "policy", "lora_path": folder}
    assert change_behind_a_stream(server, "policy", partial(overwrite, folder, root / "a"), **load).ok
    assert answer(server, "policy") == fresh["0", "b"]

    for name, meanwhile, status, weights in [
        ("overwritten", lambda folder: overwrite(folder, root / "0"), 422, "0"),
        ("touched", lambda folder: (folder / "model.safetensors").touch(), 200, "1"),
        ("deleted", shutil.rmtree, 200, "1"),
    ]:
        folder = shutil.copytree(root / "1", root / name)
        response = change_behind_a_stream(
            server, "tgi", partial(meanwhile, folder), "/update_weights", weight_dir=folder
        )
        assert (response.status_code, answer(server)) == (status, fresh[weights, "tgi"]), name
    assert server.metric("lockstep_replica_losses_total") == losses


def restart(server, replica):
    returns = server.log().count(f"Replica {replica} is back")
    os.kill(server.shard_pids(replica)[0], signal.SIGKILL)
    server.wait_for_log(f"Replica {replica} is back", returns + 1)


def test_replicas_that_restart_after_the_files_changed_give_no_other_answer_and_take_the_next_load(server, root, fresh):
    weights, adapter = (shutil.copytree(root / name, root / f"latest {name}") for name in "1a")
    assert change(server, "/update_weights", weight_dir=weights).ok
    assert change(server, "/v1/load_lora_adapter", lora_name="policy", lora_path=adapter).ok
    overwrite(adapter, root / "b")
    restart(server, 0)
    assert answer(server, "policy", {"x-replica": "0"}) == fresh["1", "a"]

    overwrite(weights, root / "0")
    restart(server, 1)
    assert answer(server) == fresh["1", "tgi"] and server.metric("lockstep_replica_up") == 1
    wait_until(lambda: listed(server)[0] == "degraded (1 of 2 replicas)")
    response = server.post("/v1/completions", body_for(PROMPT, 1, {"model": "policy"}), headers=KEY)
    assert response.status_code == 503 and "until it is loaded again" in response.text

    assert change(server, "/update_weights", weight_dir=weights).ok
    assert change(server, "/v1/load_lora_adapter", lora_name="policy", lora_path=adapter).ok
    assert all(answer(server, "policy", {"x-replica": replica}) == fresh["0", "b"] for replica in "01")


MEDDLER = """
import shutil, sys
if "lockstep.shard" in sys.orig_argv:
    from lockstep.shard.updates import _StagedWeights

    write = _StagedWeights.write

    def meddle_and_write(self):
        for path in self.files.folder.glob("*.next"):
            shutil.copyfile(path, path.with_suffix(".safetensors"))
        write(self)

    _StagedWeights.write = meddle_and_write
else:
    from lockstep.router.requests import pause

    pause.ABANDONED_AFTER_S = 0.1
"""


@pytest.fixture(scope="module")
def lone(root, tmp_path_factory):
    """One replica, with little patience. As it begins to write weights, any `model.next` overwrites their file."""
    (site := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(MEDDLER)
    with Server(root / "0", *FLAGS, "--update-dir", root, env={"PYTHONPATH": site}) as server:
        yield server


def test_an_update_whose_file_changes_while_it_is_written_is_undone(lone, root, fresh):
    folder = shutil.copytree(root / "1", root / "rewritten")

    def spoiled_update():
        overwrite(folder, root / "1")
        shutil.copy(root / "0/model.safetensors", folder / "model.next")
        response = change(lone, "/update_weights", weight_dir=folder)
        (folder / "model.next").unlink()
        overwrite(folder, root / "1")
        assert response.status_code == 422
        return response.text

    assert "the old weights stay" in spoiled_update()
    assert answer(lone) == fresh["0", "tgi"]
    assert change(lone, "/update_weights", weight_dir=folder).ok
    assert "could not be put back" in spoiled_update()  # they were in that very file
    assert lone.get("/health").status_code == lone.post("/generate", {"inputs": "a"}).status_code == 503
    assert change(lone, "/update_weights", weight_dir=folder).ok
    assert answer(lone) == fresh["1", "tgi"] and lone.get("/health").ok


def test_a_pause_that_its_trainer_has_left_fails_the_health_check(lone):
    assert lone.post("/pause").ok
    lone.wait_for_log("Still paused")
    assert (health := lone.get("/health")).status_code == 503 and "paused" in health.text
    assert lone.post("/resume").ok and lone.get("/health").ok


def test_a_drain_refuses_a_pause_and_answers_whoever_was_held(lone):
    expected = answer(lone)
    with ThreadPoolExecutor() as pool, streaming(lone, "tgi"):
        pausing = pool.submit(lone.post, "/pause")
        wait_for_metric(lone, "lockstep_paused", 1)
        held = pool.submit(answer, lone)
        wait_for_metric(lone, "lockstep_held_sequences", 1)
        lone.process.terminate()
        assert held.result() == expected
        assert pausing.result().status_code == lone.post("/pause").status_code == 503
        assert change(lone, "/update_weights", weight_dir="0").status_code == 503
    assert lone.wait() == 0
