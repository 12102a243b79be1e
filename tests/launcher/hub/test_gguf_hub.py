"""A repository that has only GGUF files, on a mock hub."""

import asyncio
import json
import shutil
from pathlib import Path

import gguf
import huggingface_hub.constants
import numpy as np
import pytest

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.hub import models
from lockstep.launcher.hub.contents import Need
from lockstep.launcher.hub.headers import fetch_header
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import answer, run, the_error
from tests.launcher.hub.mock_hub import MockHub
from tests.support.checkpoints import read_tensors, write_checkpoint
from tests.support.gguf_files import quantized, write_gguf
from tests.support.gguf_tokenizers import tokenizer_metadata
from tests.support.server import Server

REPOSITORY = "acme/small-GGUF"
NAME = f"hf.co/{REPOSITORY}:bf16"
SHAPE = {
    "block_count": 2,
    "context_length": 2048,
    "embedding_length": 64,
    "feed_forward_length": 160,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 10000.0,
}


def write_model(path, source, kind, metadata=None, **options):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    metadata = {f"qwen2.{key}": value for key, value in SHAPE.items()} | tokenizer_metadata(source) | (metadata or {})
    values = {names.get_name(name, (".weight", ".bias")): t.float().numpy() for name, t in read_tensors(source).items()}
    tensors = {name: quantized(each, kind) if each.ndim == 2 else each for name, each in values.items()}
    path.parent.mkdir(exist_ok=True)
    write_gguf(path, "qwen2", metadata, tensors, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), "qwen2", vocab_size=300)


@pytest.fixture(scope="module")
def published(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("published")
    write_model(folder / "small-F16.gguf", source, "F16")
    write_model(folder / "BF16/small-BF16.gguf", source, "BF16", split_max_tensors=10)
    write_gguf(folder / "small-Q4_K_M.gguf", "mamba", {}, {"large": np.zeros(1 << 20, np.float32)})
    write_gguf(folder / "mmproj-BF16.gguf", "clip", {}, {"norm": np.ones(4, np.float32)})
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    return folder


@pytest.fixture
def hub(published):
    with MockHub() as hub:
        hub.publish(REPOSITORY, published)
        yield hub


def downloads(hub):
    return hub.transfers - hub.ranged


def cached(home, tag):
    flags = Flags(model_id=f"{REPOSITORY}:{tag}", huggingface_hub_cache=str(home / "hub"), hf_hub_offline=True)
    return models.find(flags, Need.WEIGHTS)


@pytest.fixture(scope="module")
def launch(published, tmp_path_factory):
    """A first launch, with the hub and the folder that has its cache and its updates."""
    home = tmp_path_factory.mktemp("home")
    flags = ("--draft-model", published / "small-F16.gguf", "--speculate", 2, "--update-dir", home)
    with MockHub() as hub:
        hub.publish(REPOSITORY, published)
        with Server(NAME, "--threads", 1, "--max-batch-total-tokens", 2048, *flags, env=hub.env(home)) as server:
            yield server, hub, home


def test_a_tag_fetches_its_parts_alone_and_then_needs_no_hub(launch, published):
    server, hub, home = launch
    info, parts = server.get("/info").json(), sorted(each for each in hub.models[REPOSITORY] if "-of-" in each)
    assert (info["model_id"], info["model_sha"]) == (NAME, hub.commit(REPOSITORY))
    assert downloads(hub) == dict.fromkeys(parts, 1) and len(parts) == 3
    hub.requests.clear()
    flags = Flags(model_id=NAME, huggingface_hub_cache=str(home / "hub"))
    found = models.find(flags, Need.WEIGHTS)
    assert asyncio.run(models.fetch(flags, Need.WEIGHTS, found)) == found and hub.requests == []

    copy = shutil.copytree(home / "hub", home / "copy/hub", symlinks=True).parent
    (copy / "hub/models--acme--small-GGUF/lockstep" / f"{info['model_sha']}.json").unlink()  # as others leave it
    first = Path(cached(copy, "BF16").path)
    assert first.read_bytes() == (published / parts[0]).read_bytes()
    first.with_name(Path(parts[2]).name).resolve().unlink()
    for tag in ("BF16", "F16"):
        with pytest.raises(StartupError, match=f"{REPOSITORY}:{tag} is not wholly in the cache"):
            cached(copy, tag)


def test_new_weights_in_a_gguf_must_come_with_the_same_text(launch, source, tmp_path):
    server, _, home = launch
    before, other = answer(server), write_checkpoint(tmp_path, "qwen2", seed=1, vocab_size=300)

    def update(name, checkpoint, metadata=None):
        write_model(home / name / "model.gguf", checkpoint, "BF16", metadata)
        return server.post("/update_weights", {"weight_dir": name})

    assert "chat_template" in update("template", other, {"tokenizer.chat_template": "Another"}).text.replace(" ", "_")
    assert "in top_k" in update("sampling", other, {"general.sampling.top_k": 3}).text
    assert answer(server) == before
    assert update("other", other).status_code == 200 and answer(server) != before
    assert update("whole", source).status_code == 200 and answer(server) == before


def test_a_plan_fetches_only_headers(hub, env, tmp_path):
    flags = ("--draft-model", f"{REPOSITORY}:F16@{hub.commit(REPOSITORY)}", "--speculate", 2, "--json")
    result = run("lockstep", "plan", NAME, *flags, "--device-memory", "80GiB", env={**env, "LOG_LEVEL": "error"})
    assert result.returncode == 0 and json.loads(result.stdout)
    assert not downloads(hub) and not list(tmp_path.rglob("*.gguf"))


def test_a_header_comes_with_the_ropes_factors_and_no_weights(hub, tmp_path, monkeypatch):
    url = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": url, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tensors = {"large": np.ones(1 << 20, np.float32), "rope_freqs.weight": np.arange(8, dtype=np.float32)}
    hub.models[REPOSITORY]["m.gguf"] = write_gguf(tmp_path / "whole.gguf", "llama", {}, tensors).read_bytes()
    fetch_header(REPOSITORY, "main", "m.gguf", tmp_path)
    large, rope = (each.data for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors)
    assert rope.tolist() == list(range(8)) and large.shape == (1 << 20,) and large.mean() < 0.1


def test_what_cannot_be_served_is_refused_by_name_from_its_header(hub, env):
    hub.flowing.clear()  # so that no transfer gets past the middle of its file
    error = the_error(run("lockstep", "plan", REPOSITORY, env=env).stdout)
    assert f" {REPOSITORY}/small-Q4_K_M.gguf has the architecture 'mamba'" in error
    hub.flowing.set()
    hub.models[REPOSITORY]["small-F16.gguf"] = hub.models[REPOSITORY]["small-F16.gguf"][:-1000]
    assert "small-F16.gguf is truncated" in the_error(run("lockstep", "plan", f"{REPOSITORY}:F16", env=env).stdout)
    error = the_error(run("text-generation-server", "download-weights", f"{REPOSITORY}:Q5_K_M", env=env).stdout)
    assert "choose one of BF16, F16, Q4_K_M" in error and not downloads(hub)
