"""A repository that has only GGUF files, on a mock hub."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.hub import models
from lockstep.launcher.hub.contents import Need
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import answer, light_server, run, the_error
from tests.launcher.hub.mock_hub import MockHub
from tests.support.checkpoints import read_tensors, write_checkpoint
from tests.support.gguf_files import quantized, write_gguf
from tests.support.gguf_tokenizers import tokenizer_metadata

REPOSITORY = "acme/small-GGUF"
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


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    source = write_checkpoint(tmp_path_factory.mktemp("source"), "qwen2", vocab_size=300)
    folder, names = tmp_path_factory.mktemp("published"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    metadata = {f"qwen2.{key}": value for key, value in SHAPE.items()} | tokenizer_metadata(source)
    values = {names.get_name(name, (".weight", ".bias")): t.float().numpy() for name, t in read_tensors(source).items()}
    (folder / "BF16").mkdir()
    for name, kind, options in [("small-F16", "F16", {}), ("BF16/small-BF16", "BF16", {"split_max_tensors": 10})]:
        tensors = {name: quantized(each, kind) if each.ndim == 2 else each for name, each in values.items()}
        write_gguf(folder / f"{name}.gguf", "qwen2", metadata, tensors, **options)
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


def cached(tmp_path, tag):
    flags = Flags(model_id=f"{REPOSITORY}:{tag}", huggingface_hub_cache=str(tmp_path / "hub"), hf_hub_offline=True)
    return models.find(flags, Need.WEIGHTS)


def test_a_tag_fetches_its_parts_alone_and_then_needs_no_hub(hub, env, published, tmp_path):
    name, parts = f"hf.co/{REPOSITORY}:bf16", sorted(each for each in hub.models[REPOSITORY] if "-of-" in each)
    small = ("--max-batch-total-tokens", 2048)
    with light_server(name, *small, env=env) as server:
        expected, info = answer(server), server.get("/info").json()
    assert (info["model_id"], info["model_sha"]) == (name, hub.commit(REPOSITORY))
    assert downloads(hub) == dict.fromkeys(parts, 1) and len(parts) == 3

    hub.is_down, hub.requests = True, []
    draft = ("--draft-model", published / "small-F16.gguf", "--speculate", 2)
    with light_server(name, *small, *draft, env=env) as server:
        assert answer(server) == expected and hub.requests == []

    (tmp_path / "hub/models--acme--small-GGUF/lockstep" / f"{info['model_sha']}.json").unlink()  # as others leave it
    first = Path(cached(tmp_path, "BF16").path)
    assert first.read_bytes() == (published / parts[0]).read_bytes()
    first.with_name(Path(parts[2]).name).resolve().unlink()
    for tag in ("BF16", "F16"):
        with pytest.raises(StartupError, match=f"{REPOSITORY}:{tag} is not wholly in the cache"):
            cached(tmp_path, tag)


def test_a_plan_fetches_only_headers(hub, env, published, tmp_path):
    def plan(model, draft):
        flags = ("--draft-model", draft, "--speculate", 2, "--device-memory", "80GiB", "--json")
        return json.loads(run("lockstep", "plan", model, *flags, env={**env, "LOG_LEVEL": "error"}).stdout)

    remote = plan(f"{REPOSITORY}:BF16", f"{REPOSITORY}:F16@{hub.commit(REPOSITORY)}")
    assert not downloads(hub) and not list(tmp_path.rglob("*.gguf"))
    assert remote == plan(f"{published}:BF16", f"{published}:F16")


def test_what_cannot_be_served_is_refused_by_name_from_its_header(hub, env):
    hub.flowing.clear()  # so that no transfer gets past the middle of its file
    error = the_error(run("lockstep", "plan", REPOSITORY, env=env).stdout)
    assert f" {REPOSITORY}/small-Q4_K_M.gguf has the architecture 'mamba'" in error
    hub.flowing.set()
    hub.models[REPOSITORY]["small-F16.gguf"] = hub.models[REPOSITORY]["small-F16.gguf"][:-1000]
    assert "small-F16.gguf is truncated" in the_error(run("lockstep", "plan", f"{REPOSITORY}:F16", env=env).stdout)
    error = the_error(run("text-generation-server", "download-weights", f"{REPOSITORY}:Q5_K_M", env=env).stdout)
    assert "choose one of BF16, F16, Q4_K_M" in error and not downloads(hub)
