"""What people who come from vLLM, and the trainers that are written for it, expect."""

import pytest
from transformers import AutoTokenizer

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cli.hints import HINTS
from lockstep.launcher.cli.options import declarations
from tests.support.adapters import write_adapter
from tests.support.server import Server

QUESTION = [{"role": "user", "content": "Name a 🦜."}]
TEMPLATE = "{% for message in messages %}{{ message.role }} — {{ message.content }}\n{% endfor %}assistant —"
SAMPLED = {"prompt": "a", "max_tokens": 4, "temperature": 0.5, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def server(tiny_model, root):
    (root / "chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    flags = ("--chat-template", root / "chat.jinja", "--logprobs-mode", "processed_logprobs", "--update-dir", root)
    with Server(tiny_model, *flags, "--threads", 1) as server:
        yield server


def test_tokenize_takes_a_prompt_or_messages(tiny, tiny_model):
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    ids = theirs.encode("Name a 🦜.")
    expected = {"count": len(ids), "max_model_len": 2048, "tokens": ids, "token_strs": None}
    assert tiny.post("/tokenize", {"model": "any", "prompt": "Name a 🦜."}).json() == expected
    answer = tiny.post("/tokenize", {"messages": QUESTION, "return_token_strs": True}).json()
    assert answer["tokens"] == theirs.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert answer["token_strs"] == theirs.convert_ids_to_tokens(answer["tokens"])
    assert "`inputs`, `prompt`, `messages`" in tiny.post("/tokenize", {}).json()["error"]


def test_a_template_from_the_flag_is_used_and_named_in_the_fingerprint(server, tiny):
    text = server.post("/chat_tokenize", {"messages": QUESTION}).json()["templated_text"]
    assert text == "user — Name a 🦜.\nassistant —"
    ours, plain = (each.get("/info").json()["identity"] for each in (server, tiny))
    assert {part for part in ours if ours[part] != plain[part]} == {"chat_template", "sampling_defaults"}


def test_the_launch_sets_the_logprobs_mode_and_a_request_overrides_it(server, tiny):
    def logprobs(server, **fields):
        return server.post("/v1/completions", SAMPLED | fields).json()["choices"][0]["logprobs"]

    assert logprobs(server) == logprobs(tiny, logprobs_mode="processed_logprobs") != logprobs(tiny)
    assert logprobs(server, logprobs_mode="raw_logprobs") == logprobs(tiny)


def test_any_name_is_the_model_until_there_has_been_an_adapter(server, root, tiny_model):
    def status(name):
        return server.post("/v1/completions", SAMPLED | {"model": name}).status_code

    assert status("any") == 200
    assert server.post("/generate", {"inputs": "a", "parameters": {"adapter_id": "policy"}}).status_code == 404
    write_adapter(root / "step", tiny_model)
    assert server.post("/load_lora_adapter", {"lora_name": "policy", "lora_path": str(root / "step")}).ok
    assert (status("policy"), status("polcy")) == (200, 404)
    assert server.post("/unload_lora_adapter", {"lora_name": "policy"}).ok
    assert status("policy") == 404


def test_hints_name_our_flags_and_are_for_none_of_them():
    ours = {declared.spelling(name) for name, declared, _ in declarations(Flags)}
    assert not ours & HINTS.keys()
    assert {word.rstrip(",") for hint in HINTS.values() for word in hint.split() if word.startswith("--")} <= ours
