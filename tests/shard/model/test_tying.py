"""A config that ties the head to the embedding, beside a checkpoint that stores a head."""

import shutil

import pytest
import torch

from lockstep.kernels.cpu.ops import packed_bytes
from lockstep.proto.runtime.pretrained import resolve_config
from lockstep.proto.settings import ModelSettings
from lockstep.shard.model.drafts import load_draft_config
from lockstep.shard.model.model import Blueprint
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import our_logits, random_ids, read_config, their_logits
from tests.support.server import Server

IDS = random_ids(8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The merged head differs only in its last row, which lies beyond the first piece that is compared."""
    root = tmp_path_factory.mktemp("tying")
    tensors = read_tensors(write_checkpoint(root / "tied", vocab_size=3000, tie_word_embeddings=True))
    copy = tensors["model.embed_tokens.weight"].float()
    for name, head in {"copied": copy, "merged": torch.cat([copy[:-1], -copy[-1:]])}.items():
        write_tensors(shutil.copytree(root / "tied", root / name), tensors | {"lm_head.weight": head})
    return root


def test_a_head_that_differs_is_served(root):
    expected = their_logits(root / "merged", IDS)
    assert (expected - their_logits(root / "tied", IDS)).abs().max() > 1
    assert (our_logits(root / "merged", IDS, 2, arithmetic="integer") - expected).abs().max() < 0.01


def test_only_a_head_that_differs_takes_memory(root):
    def planned(name):
        sources = Blueprint(read_config(root / name, arithmetic="integer")).sources
        return sum(source.num_bytes(packed_bytes) for source in sources)

    assert planned("tied") == planned("copied") < planned("merged")


def test_a_draft_model_keeps_its_own_head(root):
    settings = ModelSettings(model_id="draft", path=str(root / "merged"))
    assert not load_draft_config(settings, read_config(root / "tied"), resolve_config, True).tied


def test_an_update_cannot_bring_a_head_that_has_no_room(root):
    with Server(root / "tied", "--update-dir", root, "--threads", 1) as server:
        before = server.generate("Hello", max_new_tokens=4)
        response = server.post("/update_weights", {"weight_dir": "merged"})
        assert response.status_code == 422 and "tie_word_embeddings=false" in response.text
        assert server.post("/update_weights", {"weight_dir": "copied"}).ok
        assert server.generate("Hello", max_new_tokens=4)["details"]["tokens"] == before["details"]["tokens"]
