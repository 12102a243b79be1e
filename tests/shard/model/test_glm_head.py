"""GLM-4.5's multi-token prediction head, which its checkpoint holds as one more layer."""

import pytest

from tests.golden.models import integers
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.families import SIZES, write_family
from tests.support.local_model import read_config
from tests.support.server import Server

BODY = {"prompt": [5, 9, 77, 41, 120], "max_tokens": 24, "temperature": 0, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, hidden = write_family(tmp_path_factory.mktemp("glm"), "glm4_moe"), SIZES["hidden_size"]
    edit_config(folder, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    tensors = read_tensors(folder)
    head = {name.replace("layers.1.", "layers.2."): each for name, each in tensors.items() if "layers.1." in name}
    head |= {
        f"model.layers.2.{name}.weight": tensors["model.norm.weight"] for name in ("enorm", "hnorm", "shared_head.norm")
    }
    head["model.layers.2.eh_proj.weight"] = ((integers("eh_proj", hidden, 2 * hidden) - 128) / 512).bfloat16()
    write_tensors(folder, tensors | {name: each.clone() for name, each in head.items()})
    return folder


def test_the_config_says_whether_there_is_one(model):
    assert read_config(model).mtp_layer
    assert not read_config(model, config_overrides={"num_nextn_predict_layers": 0}).mtp_layer


@pytest.mark.soak
def test_it_drafts_and_changes_no_bit(model):
    answers = []
    for flags in (("--speculate", 0), ("--speculate", 2, "--draft-model", "mtp")):
        with Server(model, "--max-total-tokens", 64, *flags) as server:
            answers.append(server.post("/v1/completions", BODY).json()["choices"])
            drafted = server.metric("lockstep_draft_tokens_total")
    assert drafted and answers[0] == answers[1]
