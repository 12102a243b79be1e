"""Finding the model: folders as people keep them, the cache, and a hub with faults."""

import json
import socket
from pathlib import Path

import pytest

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.hub import models
from lockstep.launcher.hub.contents import Need
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import (
    answer,
    assert_all_end,
    command,
    failure,
    light_server,
    run,
    started,
    the_error,
    with_mounts,
)
from tests.launcher.hub.mock_hub import MockHub
from tests.support.checkpoints import write_checkpoint
from tests.support.poolers import POOLERS, write_pooler
from tests.support.server import Server, wait_until

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(small_model):
    with MockHub() as hub:
        hub.publish("acme/small", small_model)
        yield hub


@pytest.fixture(scope="module")
def expected(small_model):
    with light_server(small_model) as server:
        return answer(server)


def download(env, model_id="acme/small", *flags, **options):
    return run("text-generation-server", "download-weights", model_id, *flags, env=env, **options)


def cached(tmp_path, model_id="acme/small", need=Need.WEIGHTS, **flags):
    return models.find(Flags(model_id=model_id, huggingface_hub_cache=str(tmp_path / "hub"), **flags), need)


@pytest.mark.stress
def test_cold_launches_share_one_download_and_the_next_never_asks_the_hub(hub, env, expected):
    hub.models["acme/small"] |= {"pytorch_model.bin": b"a pickle", "onnx/model.safetensors": b"", "modeling.py": b""}
    hub.flowing.clear()
    with started(*(light_server("acme/small", env=env) for _ in range(2))) as servers:
        for server in servers:
            server.wait_for_log("Downloaded ")  # also from the one that waits for the other
        hub.flowing.set()
        assert [answer(server.wait_until_ready()) for server in servers] == [expected] * 2
        cold_info = servers[0].get("/info").json()
        assert [server.stop() for server in servers] == [0, 0]
    assert hub.transfers[WEIGHTS] == 1
    assert not {"pytorch_model.bin", "onnx/model.safetensors", "modeling.py"} & set(hub.transfers)
    assert (cold_info["model_sha"], cold_info["model_pipeline_tag"]) == (hub.commit("acme/small"), "text-generation")

    hub.is_down, hub.requests = True, []
    with light_server("acme/small", env=env) as server:
        assert server.get("/info").json() == cold_info
    assert hub.requests == []


def test_a_download_that_is_stopped_or_cut_short_is_never_taken_for_whole(hub, env, tmp_path, small_model):
    hub.flowing.clear()
    with started(light_server("acme/small", env=env)) as (server,):
        wait_until(lambda: hub.transfers[WEIGHTS], "the transfer")
        pids = server.pids()
        assert server.stop() == 0
    assert_all_end(pids)
    assert cached(tmp_path) is None
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        cached(tmp_path, hf_hub_offline=True)

    hub.flowing.set()
    hub.cut_once.add(WEIGHTS)
    assert download(env).returncode == 0
    assert (
        Path(cached(tmp_path, hf_hub_offline=True).path, WEIGHTS).read_bytes() == (small_model / WEIGHTS).read_bytes()
    )


def leave_in_cache(hub, tmp_path, keep):
    """The cache as another program leaves it, having fetched only some files."""
    folder, sha = tmp_path / "hub/models--acme--small", hub.commit("acme/small")
    for part in ("refs", f"snapshots/{sha}"):
        (folder / part).mkdir(parents=True)
    (folder / "refs/main").write_text(sha)
    for name in filter(keep, hub.models["acme/small"]):
        (folder / "snapshots" / sha / name).write_bytes(hub.models["acme/small"][name])
    return folder / "snapshots" / sha


def test_a_cache_that_tgi_left_serves_offline_or_while_the_hub_is_down(hub, env, tmp_path, expected):
    hub.publish("acme/small", write_checkpoint(tmp_path / "m", vocab_size=300, max_position_embeddings=65536, files=3))
    snapshot = leave_in_cache(hub, tmp_path, lambda name: "index" not in name)
    with light_server("acme/small", env={**env, "HF_HUB_OFFLINE": 1}) as server:
        assert answer(server) == expected and hub.requests == []
    hub.is_down = True
    with light_server("acme/small", env=env) as server:
        assert answer(server) == expected and "is kept as it is" in server.log()
    sorted(snapshot.glob("*.safetensors"))[1].unlink()
    assert cached(tmp_path) is None


@pytest.mark.parametrize("absent", [WEIGHTS, "chat_template.jinja"])
def test_what_another_program_left_out_is_fetched(hub, env, tmp_path, absent):
    hub.models["acme/small"] |= {"consolidated.safetensors": b"other names", "chat_template.jinja": b"From the file"}
    leave_in_cache(hub, tmp_path, lambda name: name != absent)
    with light_server("acme/small", env=env) as server:
        chat = server.post("/chat_tokenize", {"messages": [{"role": "user", "content": "Hi"}]})
        assert chat.json()["templated_text"] == "From the file"
    assert set(hub.transfers) == {absent}


def test_a_503_is_retried(hub, env, tmp_path):
    hub.failures = 1
    result = download(env)
    assert result.returncode == 0 and cached(tmp_path) and not hub.failures


def test_a_hub_that_never_answers_meets_a_deadline(env):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = download({**env, "HF_ENDPOINT": endpoint, "STARTUP_TIMEOUT": 2})
    assert "the download did not answer within 2 s" in the_error(result.stdout)


def test_download_weights_updates_a_revision_once_all_of_it_is_there(hub, env, tmp_path):
    assert download(env).returncode == 0
    old = cached(tmp_path)
    hub.is_down = True
    kept = download(env)
    assert kept.returncode == 0 and f"{old.sha} is kept" in kept.stdout
    hub.is_down = False
    hub.publish("acme/small", write_checkpoint(tmp_path / "new", seed=2, vocab_size=300, files=3))
    hub.flowing.clear()
    updating = Server("unused", env=env)
    updating.command = command("text-generation-server", "download-weights", "acme/small", "--json-output")
    with started(updating):
        wait_until(lambda: any("-of-" in name for name in list(hub.transfers)), "the transfer")
        assert cached(tmp_path) == old
        hub.flowing.set()
        assert updating.wait() == 0
    assert (
        "Successfully downloaded weights" in [json.loads(line) for line in updating.log().splitlines()][-1]["message"]
    )
    new = cached(tmp_path)
    assert new.sha == hub.commit("acme/small") != old.sha and cached(tmp_path, revision=old.sha) == old
    sorted(Path(new.path).glob("*.safetensors"))[1].resolve().unlink()
    assert cached(tmp_path) is None and cached(tmp_path, need=Need.TOKENIZER) == new


def test_a_gated_model_needs_its_token(hub, env):
    hub.tokens["acme/small"] = "hf_letmein"
    assert "acme/small is gated" in (error := the_error(download(env).stdout)) and "HF_TOKEN" in error
    allowed = download({**env, "HF_API_TOKEN": "hf_letmein", "HF_TOKEN": "hf_other", "LOG_LEVEL": "debug"})
    assert allowed.returncode == 0 and "hf_letmein" not in allowed.stdout


def test_what_the_hub_cannot_give_is_one_line(hub, env):
    def error(*arguments, **more):
        result = download({**env, **more}, *arguments)
        assert result.returncode == 1
        return the_error(result.stdout)

    assert "the hub has no such model" in failure(light_server("acme/smal", env=env))
    assert "has no revision v9" in error("acme/small", "--revision", "v9")
    hub.models["acme/old"] = {"config.json": b"{}", "pytorch_model.bin": b"a pickle"}
    assert "only pickled weights" in error("acme/old")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "check the network" in error(HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert "cannot write to the cache" in error(HF_HUB_CACHE="/dev/null/hub")
    hub.claimed_size = 10**18
    assert "make room" in error()
    assert not any(name.endswith((".bin", ".safetensors")) for name in hub.transfers)


def test_a_disk_that_fills_up(env, tmp_path):
    tiny_disk = with_mounts(f"mount -t tmpfs -o size=4k tmpfs '{tmp_path}'")
    assert "is full; make room" in the_error(download(env, prefix=tiny_disk).stdout)


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, env):
    hub.models["acme/small"]["config.json"] = b'{"model_type": "llama4"}'
    assert "llama4" in failure(light_server("acme/small", env=env))
    assert set(hub.transfers) == {"config.json", "tokenizer_config.json"}


def test_a_read_only_folder_with_spaces_links_and_windows_text(small_model, other_model, tmp_path, expected):
    folder = tmp_path / "my models" / "small (copy) é"
    folder.mkdir(parents=True)
    for path in other_model.iterdir():
        if path.suffix == ".safetensors":
            (folder / path.name).symlink_to(path)
        else:
            (folder / path.name).write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    folder.chmod(0o555)
    before = sorted(folder.iterdir())
    (tmp_path / "latest").symlink_to(folder)
    (tmp_path / "tokenizers.py").write_text("raise SystemExit('imported from the current directory')")
    # The weights come from elsewhere, so the answer is that of the model they belong to.
    with light_server("latest", "--weights-cache-override", small_model, cwd=tmp_path) as server:
        assert answer(server) == expected
    with light_server(folder) as server:
        assert answer(server) != expected
    assert sorted(folder.iterdir()) == before


def test_ids_and_revisions_stay_inside_the_cache(tmp_path, small_model):
    for model_id in ("a/b/c", "../nowhere", "a--b/c", "https://example.invalid/a/b", "a b"):
        with pytest.raises(StartupError, match="neither a folder nor a hub id"):
            cached(tmp_path, model_id)
    for revision in ("../../x", "/etc/passwd", "a b"):
        with pytest.raises(StartupError, match="--revision"):
            cached(tmp_path, revision=revision)
    with pytest.raises(StartupError, match="is a file"):
        cached(tmp_path, str(small_model / WEIGHTS))


def test_an_embedders_modules_are_fetched_and_a_cache_without_one_is_not_whole(hub, env, tmp_path):
    hub.publish("acme/embedder", write_pooler(tmp_path / "embedder", POOLERS["roberta-layers"]))
    wanted = set(hub.models["acme/embedder"])
    hub.models["acme/embedder"] |= {"2_Dense/pytorch_model.bin": b"a pickle", "onnx/config.json": b"{}"}
    assert download(env, "acme/embedder").returncode == 0
    assert set(hub.transfers) == wanted > {"modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"}
    Path(cached(tmp_path, "acme/embedder").path, "5_Dense/model.safetensors").unlink()
    assert cached(tmp_path, "acme/embedder") is None and cached(tmp_path, "acme/embedder", Need.CONFIG)
