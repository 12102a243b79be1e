"""The fingerprint names everything that decides the bits, and nothing else."""

import os
import shutil
import signal
from importlib.metadata import version

import pytest

from lockstep.proto.revisions import REVISIONS
from lockstep.router.text import loading
from tests.conftest import REAL_MODEL, REAL_REVISION
from tests.promise.answers import SMALL_FLAGS, ask, random_ids, write_small_model
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.server import Server


def fingerprint(server):
    return server.get("/info").json()["system_fingerprint"]


def test_a_copy_in_a_folder_has_the_fingerprint_of_the_hubs_model(real, real_model, tmp_path):
    with Server(REAL_MODEL, "--revision", REAL_REVISION, env={"HF_HUB_OFFLINE": 1}) as from_hub:
        assert fingerprint(from_hub) == fingerprint(real)
    with Server(shutil.copytree(real_model, tmp_path / "copy"), "--num-shard", 2) as from_folder:
        assert fingerprint(from_folder) == fingerprint(real)
    assert version("lockstep-inference") not in fingerprint(real)


def test_a_replica_that_comes_back_with_one_other_value_is_refused_by_name(tmp_path):
    folder, prompt = write_small_model(tmp_path), random_ids(20, seed=0)
    with Server(folder, *SMALL_FLAGS, "--num-replicas", 2) as server:
        answer, before = ask(server, prompt, 8), fingerprint(server)
        tensors = read_tensors(folder)
        tensors["model.embed_tokens.weight"][prompt[-1], 9] += 1
        write_tensors(folder, tensors)
        os.kill(server.shard_pids(replica=1)[0], signal.SIGKILL)
        refusal = server.wait_for_log("would compute other bits")
        assert "eplica 1" in refusal and "weights: " in refusal and "config: " not in refusal
        later = [ask(server, prompt, 8) for _ in range(4)]
        assert later == [answer] * 4 and {each.replica for each in later} == {"0"}
    with Server(folder, *SMALL_FLAGS) as server:
        assert ask(server, prompt, 8) != answer and fingerprint(server) != before


@pytest.mark.parametrize("changed", ["tokenizers", "llguidance", "jinja2", "revision"])
def test_code_that_decides_ids_or_masks_is_part_of_it(tiny_model, monkeypatch, changed):
    before = loading.load_text(tiny_model).identity
    monkeypatch.setattr(loading, "version", lambda name: "99" if name == changed else version(name))
    monkeypatch.setitem(REVISIONS, "router", REVISIONS["router"] + (changed == "revision"))
    assert loading.load_text(tiny_model).identity != before
