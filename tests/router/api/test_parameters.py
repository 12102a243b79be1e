"""A sampling parameter means the same through every API."""

import pytest

from lockstep.proto.client import Client

PROMPT = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"
LIMIT = 24


@pytest.fixture
def ids_everywhere(real):
    def ask(**fields):
        native = {**fields, "do_sample": True} if fields["temperature"] else {**fields, "temperature": None}
        tokens = real.generate(PROMPT, max_new_tokens=LIMIT, **native)["details"]["tokens"]
        body = {"prompt": PROMPT, "max_tokens": LIMIT, "return_token_ids": True, **fields}
        ids = real.post("/v1/completions", body).json()["choices"][0]["token_ids"]
        with Client(f"127.0.0.1:{real.grpc_port}") as client:
            assert [token.id for token in client.generate(PROMPT, max_new_tokens=LIMIT, **fields).tokens] == ids
        assert [token["id"] for token in tokens] == ids
        return ids

    return ask


def test_min_p_of_one_leaves_the_likeliest_token_alone(ids_everywhere):
    hot = {"temperature": 5.0, "seed": 3}
    assert ids_everywhere(**hot, min_p=1.0) == ids_everywhere(temperature=0) != ids_everywhere(**hot, min_p=0.01)


def test_min_tokens_puts_off_the_end_of_text(ids_everywhere):
    short = ids_everywhere(temperature=0)
    longer = ids_everywhere(temperature=0, min_tokens=len(short) + 1)
    assert len(longer) > len(short) + 1 and longer[: len(short) - 1] == short[:-1]


@pytest.mark.parametrize("fields", [{"min_p": 1.5}, {"min_p": -0.1}, {"min_tokens": -1}, {"min_tokens": 9}])
def test_a_value_out_of_range_is_named(tiny, fields):
    for path, body in [
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 8, **fields}}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8, **fields}),
    ]:
        response = tiny.post(path, body)
        assert (response.status_code, next(iter(fields)) in response.json()["error"]) == (422, True)
