"""TGI's routes that generate nothing."""

import subprocess
from pathlib import Path

from lockstep.proto.release import VERSION
from tests.support.server import LAUNCHER


def test_tokenize_gives_byte_offsets(tiny):
    text = "naïve café, then more"
    pieces = tiny.post("/tokenize", {"inputs": text, "parameters": {"truncate": 1}}).json()
    prefill = tiny.generate(text, max_new_tokens=1, decoder_input_details=True)["details"]["prefill"]
    assert [piece["id"] for piece in pieces] == [token["id"] for token in prefill]
    assert all(text.encode()[piece["start"] : piece["stop"]].decode() == piece["text"] for piece in pieces)
    assert pieces[-1]["stop"] == len(text.encode())


def test_chat_tokenize_shows_the_prompt_that_chat_uses(tiny):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    shown = tiny.post("/chat_tokenize", chat).json()
    assert shown["templated_text"].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert len(shown["tokenize_response"]) == tiny.post("/v1/chat/completions", chat).json()["usage"]["prompt_tokens"]


def test_health_and_info(tiny, tiny_model):
    for path in ("/", "/health", "/ping"):
        response = tiny.get(path)
        assert (response.status_code, response.content) == (200, b"")
    git = ["git", "-C", Path(__file__).parent]
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    changes = subprocess.check_output([*git, "status", "--porcelain", "--untracked-files=no"])
    expected = {
        **dict.fromkeys(["model_sha", "model_pipeline_tag", "docker_label"]),
        **{"version": VERSION, "sha": head.strip() + "-dirty" * bool(changes)},
        **{"model_id": str(tiny_model), "router": "text-generation-router", "max_concurrent_requests": 128},
        **{"max_best_of": 2, "max_stop_sequences": 4, "max_input_tokens": 2047, "max_total_tokens": 2048},
        **{"validation_workers": 2, "max_client_batch_size": 4},
    }
    info = tiny.get("/info").json()
    assert {key: info[key] for key in expected} == expected
    assert subprocess.check_output([LAUNCHER, "--version"], text=True) == f"lockstep {VERSION} (commit {info['sha']})\n"
