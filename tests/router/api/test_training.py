"""What a trainer asks of a rollout."""

import json

import pytest

SAMPLING = {"temperature": 0.5, "seed": 3, "max_tokens": 9, "logprobs": 2}


def test_tokens_in_and_out_repeat_a_chat_and_a_rescoring_has_the_same_bits(tiny):
    body = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True, **SAMPLING, "logprobs": True}
    chat = tiny.post("/v1/chat/completions", body).json()
    prompt, ids = chat["prompt_token_ids"], chat["choices"][0]["token_ids"]
    logprobs = [each["logprob"] for each in chat["choices"][0]["logprobs"]["content"]]

    body = {"token_ids": prompt, "sampling_params": SAMPLING}
    [choice] = tiny.post("/inference/v1/generate", body).json()["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (ids, "length")
    assert [(each["token"], each["logprob"]) for each in choice["logprobs"]["content"]] == [
        (f"token_id:{token}", logprob) for token, logprob in zip(ids, logprobs, strict=True)
    ]
    *frames, _ = tiny.post("/inference/v1/generate", body | {"stream": True}).text.split("data: ")[1:]
    assert [token for frame in frames for token in json.loads(frame)["choices"][0]["token_ids"]] == ids

    body = {"token_ids": prompt + ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}}
    scores = tiny.post("/inference/v1/generate", body).json()["prompt_logprobs"][len(prompt) :]
    assert [each[str(token)]["logprob"] for each, token in zip(scores, ids, strict=True)] == logprobs


def test_processed_logprobs_are_after_the_temperature(tiny):
    def lead(**fields):
        body = {"token_ids": [7, 8], "sampling_params": SAMPLING | fields}
        best, second = tiny.post("/inference/v1/generate", body).json()["choices"][0]["logprobs"]["content"][0][
            "top_logprobs"
        ]
        return best["logprob"] - second["logprob"]

    assert lead(logprobs_mode="processed_logprobs") == pytest.approx(lead() / SAMPLING["temperature"], rel=1e-3)
