"""TGI's generating routes, down to the keys that are omitted and the defaults that differ by route."""

import json
import re

import pytest

PROMPT = "The capital of France is"


def ids(answer):
    return [token["id"] for token in answer["details"]["tokens"]]


def forcing(text):
    return {"type": "regex", "value": re.escape(text).replace("\\ ", " ")}


def strict_json(data):
    return json.loads(data, parse_constant=pytest.fail)


def test_the_bare_answer_has_only_its_text(tiny):
    response = tiny.post("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 4}, "unknown": 1})
    assert response.json() == {"generated_text": tiny.generate(PROMPT, max_new_tokens=4)["generated_text"]}


def test_details(tiny):
    answer = tiny.generate(PROMPT, max_new_tokens=4)
    tokens = answer["details"].pop("tokens")
    assert answer["details"] == {"finish_reason": "length", "generated_tokens": 4, "seed": None, "prefill": []}
    assert [set(token) for token in tokens] == [{"id", "text", "logprob", "special"}] * 4
    assert "".join(token["text"] for token in tokens) == answer["generated_text"]


def test_prompt_logprobs_imply_details(tiny):
    prefill = tiny.generate(PROMPT, max_new_tokens=1, details=False, decoder_input_details=True)["details"]["prefill"]
    assert "".join(token["text"] for token in prefill) == PROMPT
    assert [token["logprob"] is None for token in prefill] == [True, False, False, False, False]
    assert set(prefill[0]) == {"id", "text", "logprob"}


def test_top_tokens_lead_with_the_greedy_choice(tiny):
    details = tiny.generate(PROMPT, max_new_tokens=3, top_n_tokens=4)["details"]
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    for top in details["top_tokens"]:
        assert len(top) == 4
        assert top == sorted(top, key=lambda token: -token["logprob"])


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"seed": 1, "temperature": 1.0, "top_p": 1.0}, False),
        ({"repetition_penalty": 1.2, "frequency_penalty": 1}, False),
        ({"do_sample": True}, True),
        ({"temperature": 0.5}, True),
        ({"top_k": 5}, True),
        ({"top_p": 0.5}, True),
        ({"typical_p": 0.5}, True),
    ],
)
def test_what_turns_sampling_on(tiny, parameters, samples):
    assert (tiny.generate(PROMPT, max_new_tokens=1, **parameters)["details"]["seed"] is not None) == samples


def test_no_parameters_samples_and_empty_parameters_do_not(guarded):
    def texts(body):
        answers = [guarded.post("/generate", {"inputs": "Hi", **body}, headers=guarded.authorized) for _ in range(8)]
        return {answer.json()["generated_text"] for answer in answers}

    assert len(texts({})) > 1
    assert len(texts({"parameters": {}})) == 1


def test_the_reported_seed_repeats_the_answer(tiny):
    first = tiny.generate(PROMPT, max_new_tokens=8, temperature=2)
    assert tiny.generate(PROMPT, max_new_tokens=8, temperature=2, seed=first["details"]["seed"]) == first


def test_a_watermark_changes_the_answer_repeatably(tiny):
    marked = tiny.generate(PROMPT, max_new_tokens=24, watermark=True)
    assert marked == tiny.generate(PROMPT, max_new_tokens=24, watermark=True)
    assert marked["details"]["tokens"] != tiny.generate(PROMPT, max_new_tokens=24)["details"]["tokens"]


def test_best_of_returns_the_likeliest_and_lists_the_rest(tiny):
    def mean(details):
        return sum(token["logprob"] for token in details["tokens"]) / len(details["tokens"])

    for _ in range(4):
        best = tiny.generate(PROMPT, max_new_tokens=4, best_of=2, do_sample=True)["details"]
        (other,) = best["best_of_sequences"]
        assert mean(best) >= mean(other)
        assert best["seed"] != other["seed"]
    alone = tiny.generate(PROMPT, max_new_tokens=4, do_sample=True, seed=other["seed"])
    assert other == {"generated_text": alone["generated_text"], **alone["details"]}


def test_truncate_keeps_the_last_tokens(tiny):
    assert ids(tiny.generate(PROMPT, max_new_tokens=4, truncate=2)) == ids(
        tiny.generate(" France is", max_new_tokens=4)
    )


@pytest.mark.parametrize("path", ["/", "/invocations"])
def test_the_compatibility_routes_return_a_list_and_the_full_text(tiny, path):
    text = tiny.generate(PROMPT, max_new_tokens=3)["generated_text"]
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3}}
    assert tiny.post(path, body).json() == [{"generated_text": PROMPT + text}]
    last_frame = tiny.post(path, {**body, "stream": True}).content.split(b"data: ")[-1]
    assert json.loads(last_frame)["generated_text"] == PROMPT + text
    body["parameters"]["return_full_text"] = False
    assert tiny.post(path, body).json() == [{"generated_text": text}]


def test_invocations_takes_openai_bodies(tiny):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 3, "seed": 1},
    }
    for path, body in bodies.items():
        assert tiny.post("/invocations", body).json()["choices"] == tiny.post(path, body).json()["choices"]
    assert "`inputs`, `messages`, `prompt`" in tiny.post("/invocations", {}).json()["error"]


def test_vertex_honours_every_parameter(tiny):
    parameters = {"max_new_tokens": 5, "temperature": 3, "top_k": 7, "seed": 2, "return_full_text": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1}
    best_of = {"inputs": "a", "parameters": {"best_of": 2, "do_sample": True, "grammar": forcing("yes")}}
    response = tiny.post("/vertex", {"instances": [best_of, {"inputs": PROMPT, "parameters": parameters}, chat]})
    assert response.json()["predictions"] == [
        "yes",
        tiny.generate(PROMPT, **parameters)["generated_text"],
        tiny.post("/v1/chat/completions", chat).json()["choices"][0]["message"]["content"],
    ]
    for instances in ([], [{**chat, "n": 2}], [chat] * 129):
        assert tiny.post("/vertex", {"instances": instances}).status_code == 422


def test_a_stream_is_the_same_answer_in_frames(tiny):
    parameters = {"max_new_tokens": 6, "seed": 3, "temperature": 2, "top_n_tokens": 2}
    whole = tiny.generate(PROMPT, **parameters)
    *earlier, last = frames = list(tiny.stream(PROMPT, **parameters))
    assert [frame["index"] for frame in frames] == [1, 2, 3, 4, 5, 6]
    assert [frame["token"] for frame in frames] == whole["details"]["tokens"]
    assert [frame["top_tokens"] for frame in frames] == whole["details"]["top_tokens"]
    assert all(frame["generated_text"] is None and frame["details"] is None for frame in earlier)
    assert last["generated_text"] == whole["generated_text"]
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 6, "seed": 3, "input_length": 5}


def test_a_stream_on_the_wire(tiny):
    response = tiny.post("/generate_stream", {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}})
    assert re.fullmatch(rb"(:\n\n)*(data: \{[^\n]*\}\n\n(:\n\n)*){2}", response.content)
    assert b"top_tokens" not in response.content
    assert response.headers["content-type"] == "text/event-stream"
    assert response.headers["x-accel-buffering"] == "no"
    assert (response.headers["x-compute-characters"], response.headers["x-replica"]) == (str(len(PROMPT)), "0")


def test_headers(tiny):
    prompt = "é " * 40
    tiny.generate(prompt, max_new_tokens=1)
    headers = tiny.post("/generate", {"inputs": prompt, "parameters": {"max_new_tokens": 3}}).headers
    assert headers["x-compute-type"].startswith("1-cpu")
    assert (headers["x-compute-characters"], headers["x-generated-tokens"], headers["x-replica"]) == ("80", "3", "0")
    assert int(headers["x-prompt-tokens"]) == len(tiny.post("/tokenize", {"inputs": prompt}).json())
    assert 0 < int(headers["x-cached-tokens"]) < int(headers["x-prompt-tokens"])
    assert headers["x-system-fingerprint"] == tiny.get("/info").json()["system_fingerprint"]
    parts = sum(int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference"))
    assert 0 <= int(headers["x-total-time"]) - parts <= 3
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(int(headers["x-total-time"]), abs=1.01)
    assert int(headers["x-time-per-token"]) == pytest.approx(int(headers["x-inference-time"]) / 3, abs=1)


@pytest.mark.parametrize(
    "grammar",
    [
        {
            "type": "json",
            "value": {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False},
        },
        {"type": "json", "value": '{"const": {"a": 1}}'},
        {"type": "json_object", "value": {"const": {"a": 1}}},
        {"type": "json_schema", "value": {"name": "n", "schema": {"const": {"a": 1}}}},
    ],
)
def test_each_spelling_of_a_json_grammar(tiny, grammar):
    assert json.loads(tiny.generate(PROMPT, grammar=grammar, max_new_tokens=400)["generated_text"]) == {"a": 1}


def test_characters_that_span_tokens_are_never_broken(tiny):
    text = "a🦜b龘c"
    count = tiny.generate(PROMPT, grammar=forcing(text))["details"]["generated_tokens"]
    seen = set()
    for limit in range(1, count + 1):
        frames = list(tiny.stream(PROMPT, grammar=forcing(text), max_new_tokens=limit))
        joined = "".join(frame["token"]["text"] for frame in frames if not frame["token"]["special"])
        assert joined == frames[-1]["generated_text"]
        assert joined == tiny.generate(PROMPT, grammar=forcing(text), max_new_tokens=limit)["generated_text"]
        assert text.startswith(joined)
        seen.add(joined)
    assert text in seen
    assert len(seen) < count - 1, "no limit ended inside a character"


def test_leading_spaces_survive_a_sentencepiece_tokenizer(guarded):
    body = {"inputs": "def double(x):\n", "parameters": {"grammar": forcing("    return 2")}}
    assert guarded.post("/generate", body, headers=guarded.authorized).json()["generated_text"] == "    return 2"
    stream = guarded.post("/generate_stream", body, headers=guarded.authorized).content
    tokens = [json.loads(line[5:])["token"] for line in stream.splitlines() if line.startswith(b"data:")]
    assert "".join(token["text"] for token in tokens if not token["special"]) == "    return 2"


def test_a_stop_inside_a_token_ends_there_and_stays_in_the_text(real):
    answer = real.generate(PROMPT, max_new_tokens=20, stop=["ari"])
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == (" Paris", "stop_sequence")


def test_top_tokens_under_a_grammar_that_allows_one_token_are_strict_json(tiny):
    parameters = {"grammar": forcing("7"), "top_n_tokens": 5, "details": True}
    details = strict_json(tiny.post("/generate", {"inputs": PROMPT, "parameters": parameters}).content)["details"]
    assert details["top_tokens"][0] == [details["tokens"][0]]
    assert details["tokens"][0]["logprob"] == 0.0
    assert (details["finish_reason"], details["tokens"][-1]["special"]) == ("eos_token", True)
