"""`suppress_tokens` of generation_config.json. Gemma 4 12B ranks its end-of-image token first in plain text."""

import json

import pytest

from lockstep.launcher.hub.generation_config import sampling_defaults
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.sampling import MAX_LOGIT_BIASES
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server


def suppressing(folder, tokens):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "suppress_tokens": tokens}))
    return folder


def test_no_route_picks_them_unless_the_request_insists(tiny, tmp_path):
    def generated(server):
        return [token["id"] for token in server.generate("Hello", max_new_tokens=4)["details"]["tokens"]]

    def completed(server, **fields):
        return server.post("/v1/completions", {"prompt": "Hello", "max_tokens": 4, "temperature": 0, **fields})

    def text(server, **fields):
        return completed(server, **fields).json()["choices"][0]["text"]

    likeliest = generated(tiny)[0]
    with Server(suppressing(write_checkpoint(tmp_path), [likeliest, 10**6]), "--threads", 1) as server:
        assert likeliest not in generated(server)
        assert text(server) == text(tiny, logit_bias={likeliest: -100}) != text(tiny)
        assert text(server, logit_bias={likeliest: 0}) == text(tiny)
        assert text(server, allowed_token_ids=[likeliest]) == text(tiny, allowed_token_ids=[likeliest])
        full = completed(server, logit_bias=dict.fromkeys(range(likeliest + 1, likeliest + 1 + MAX_LOGIT_BIASES), 1))
        assert full.status_code == 422 and "suppress_tokens" in full.text
        assert server.get("/info").json()["system_fingerprint"] != tiny.get("/info").json()["system_fingerprint"]


@pytest.mark.parametrize("tokens", [7, ["<image|>"], [-1], list(range(MAX_LOGIT_BIASES + 1))])
def test_a_bad_list_stops_the_launch(tmp_path, tokens):
    with pytest.raises(StartupError, match="`suppress_tokens` must be a list of at most"):
        sampling_defaults(str(suppressing(tmp_path, tokens)))
