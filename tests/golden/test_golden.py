"""Stored hashes of token ids and logprobs. They hold on every CPU.

`GOLDEN_RECORD=1 pytest tests/golden` stores the hashes of new models and requests. It replaces none, unless a revision
in `proto/revisions.py` has risen. So a change that moves a bit also changes the fingerprint.
"""

import hashlib
import json
import os
import struct
from pathlib import Path

import pytest

from lockstep.proto.revisions import REVISIONS
from tests.golden.models import MODELS, VOCAB_SIZE, integers, write_model
from tests.support.server import Server

HASHES = Path(__file__).with_name("hashes.json")
NEW_TOKENS = 24
TEXT = "The capital of France is Paris, and the capital of Italy is"
# Longer than one split of attention, and than every window.
LONG_PROMPT = [int(value) + VOCAB_SIZE - 256 for value in integers("prompt", 300)]
SEEDED = {"temperature": 0.9, "seed": 7}

COMPLETIONS = {
    "greedy": {"prompt": LONG_PROMPT, "temperature": 0},
    "scored": {"prompt": LONG_PROMPT[:40], "temperature": 0, "echo": True},
    "sampled": SEEDED,
    "filters": SEEDED | {"top_k": 40, "top_p": 0.9, "typical_p": 0.8},
    "penalties": SEEDED
    | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -0.4, "logit_bias": {"260": 4}},
    "min-p": SEEDED | {"temperature": 2, "min_p": 0.1, "top_p": 0.9},
    "min-tokens": SEEDED | {"min_tokens": 12, "ignore_eos": False, "logit_bias": {"2": 100}},
    "grammar": SEEDED | {"response_format": {"type": "regex", "value": "[a-m ]{200}"}},
}
# These report logprobs from after the logits processors.
GENERATIONS = {
    "tgi-filters": SEEDED | {"do_sample": True, "top_k": 40, "top_p": 0.9, "typical_p": 0.8},
    "tgi-penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.7, "watermark": True},
}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
CHATS = {
    "chat": {},
    "chat-schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
    "chat-tool": {
        "tools": [{"type": "function", "function": {"name": "find", "parameters": CITY}}],
        "tool_choice": "find",
    },
}


def digest(ids, logprobs):
    assert len(set(logprobs)) > 4, "too dull an answer to show a change"
    return hashlib.sha256(struct.pack(f"<{len(ids)}i{len(logprobs)}f", *ids, *logprobs)).hexdigest()[:16]


def complete(server, options):
    body = {"prompt": TEXT, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 3, "return_token_ids": True}
    response = server.post("/v1/completions", body | options)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    chosen = [value for value in choice["logprobs"]["token_logprobs"] if value is not None]
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"] if top]
    return digest(choice["token_ids"], chosen + best)


def generate(server, options):
    details = server.generate(TEXT, max_new_tokens=NEW_TOKENS, top_n_tokens=3, **options)["details"]
    tokens = details["tokens"] + [token for top in details["top_tokens"] for token in top]
    return digest([token["id"] for token in details["tokens"]], [token["logprob"] for token in tokens])


def chat(server, options):
    body = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": NEW_TOKENS, "logprobs": True}
    response = server.post("/v1/chat/completions", body | SEEDED | {"return_token_ids": True} | options)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return digest(choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]])


def answers(server):
    found = {request: complete(server, options) for request, options in COMPLETIONS.items()}
    return found | {request: generate(server, options) for request, options in GENERATIONS.items()}


def assert_golden(name, found):
    stored, revisions = json.loads(HASHES.read_text()), {part: REVISIONS[part] for part in ("cpu", "router")}
    if os.environ.get("GOLDEN_RECORD"):
        if sum(revisions.values()) > sum(stored["revisions"].values()):
            stored = {"revisions": revisions}
        stored[name] = found | stored.get(name, {})
        HASHES.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")
    assert stored["revisions"] == revisions, "a revision has changed: record the hashes again"
    assert found == stored[name], "a bit has moved: mend that, or raise a revision and record the hashes again"


@pytest.mark.parametrize("name", MODELS)
def test_tiny_models_keep_their_bits(name, tmp_path):
    with Server(write_model(tmp_path, MODELS[name]), "--threads", 1, *MODELS[name].flags) as server:
        assert_golden(name, answers(server))


def test_the_real_model_keeps_its_bits(real):
    chats = {request: chat(real, options) for request, options in CHATS.items()}
    assert_golden("SmolLM2-135M-Instruct", answers(real) | chats)
