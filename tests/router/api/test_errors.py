"""An error names the field that the client sent, once."""

import pytest

LONG = " a" * 3000
TURNS = [{"role": "user", "content": LONG}]
HI = [{"role": "user", "content": "Hi"}]


def message(server, path, body):
    error = server.post(path, body).json()["error"]
    return (error if isinstance(error, str) else error["message"]).partition("Input validation error: ")[2]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": LONG, "max_output_tokens": 5}),
        ("/v1/messages", {"messages": TURNS, "max_tokens": 5}),
        ("/v1/chat/completions", {"messages": TURNS, "max_tokens": 5}),
        ("/v1/chat/completions", {"messages": TURNS, "max_completion_tokens": 5}),
        ("/v1/completions", {"prompt": LONG, "max_tokens": 5}),
        ("/invocations", {"prompt": LONG, "max_tokens": 5}),
        ("/inference/v1/generate", {"token_ids": [5] * 3000, "sampling_params": {"max_tokens": 5}}),
        ("/generate", {"inputs": LONG, "parameters": {"max_new_tokens": 5}}),
    ],
)
def test_a_long_prompt_is_refused_in_the_apis_own_words(tiny, path, body):
    prompt, limit = body
    [limit] = body[limit] if isinstance(body[limit], dict) else [limit]
    assert message(tiny, path, body).startswith(f"`{prompt}` tokens + `{limit}` must be <= 2048")


@pytest.mark.parametrize(
    ("path", "body", "whole"),
    [
        ("/v1/responses", {"input": [{"role": "user"}]}, "`input[0].content` is required"),
        ("/v1/responses", {"input": 5}, "`input` should be a valid string or a valid list"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_text", "text": 5}]}]},
            "`input[0].content[0].text` should be a valid string",
        ),
        ("/v1/responses", {"input": "", "tool_choice": {"type": "function"}}, "`tool_choice.name` is required"),
        ("/v1/responses", {"input": "", "tool_choice": {"type": "allowed_tools"}}, "`tool_choice.tools` is required"),
        (
            "/v1/responses",
            {"input": "", "tool_choice": "all"},
            "`tool_choice` should be 'auto', 'none' or 'required' or an object",
        ),
        ("/v1/responses", {"top_k": "1"}, "`top_k` should be a valid integer; `input` is required"),
        ("/v1/messages", {"messages": HI, "system": [{"type": "text"}]}, "`system[0].text` is required"),
        (
            "/v1/messages",
            {"messages": HI, "stop_sequences": ["a" * 2000]},
            "a `stop_sequences` sequence must have 1 to 1024 characters. Given: 2000",
        ),
        ("/v1/chat/completions", {"messages": HI, "stop": [5]}, "`stop[0]` should be a valid string"),
    ],
)
def test_no_other_branch_of_a_union_is_heard(tiny, path, body, whole):
    assert message(tiny, path, body) == whole
