"""The fields that vLLM and llama.cpp add to OpenAI's. Each acts, on chat and on completions."""

import json

import openai
import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server

QUESTION = [{"role": "user", "content": "Name a city."}]
PROMPT = "<|im_start|>user\nName a city.<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False
GREEDY = {"max_tokens": 12, "temperature": 0, "return_token_ids": True}


def post(server, path, body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.content.split(b"\n") if line.startswith(b"data: {")]


def complete(server, **fields):
    return post(server, "/v1/completions", {"prompt": PROMPT, **GREEDY, **fields})


def chat(server, **fields):
    return post(server, "/v1/chat/completions", {"messages": QUESTION, **GREEDY, **fields})


@pytest.fixture(params=["completion", "chat", "chat stream"])
def ask(request, tiny):
    """Gives the text, the ids and the finish reason."""

    def ask(**fields):
        if request.param == "chat stream":
            choices = [chunk["choices"][0] for chunk in chat(tiny, stream=True, **fields)]
            ids = [id for choice in choices for id in choice.get("token_ids", ())]
            return "".join(choice["delta"]["content"] for choice in choices), ids, choices[-1]["finish_reason"]
        [choice] = (chat if request.param == "chat" else complete)(tiny, **fields)["choices"]
        return (
            choice.get("message", {}).get("content", choice.get("text")),
            choice["token_ids"],
            choice["finish_reason"],
        )

    return ask


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def test_a_stop_token_ends_the_text_and_is_shown_on_request(ask, tokenizer):
    _, ids, _ = ask()
    stop = {"stop_token_ids": [ids[3], 2**31 - 1], "ignore_eos": True}
    assert ask(**stop) == (tokenizer.decode(ids[:3]), ids[:4], "stop")
    assert ask(**stop, include_stop_str_in_output=True)[0] == tokenizer.decode(ids[:4])
    assert ids[3] not in ask(**stop, min_tokens=6)[1][:6]


def test_a_kept_stop_string_is_the_end_of_the_text_even_inside_a_token(ask):
    assert ask(guided_regex="in Paris now", stop="ari", include_stop_str_in_output=True)[0] == "in Pari"


def test_only_allowed_tokens_come(ask):
    assert set(ask(allowed_token_ids=[500, 600, 2**31 - 1], temperature=50, seed=1)[1]) == {500, 600}


def test_a_bad_word_is_never_completed_though_it_may_begin(ask, tokenizer):
    [cat], [dog] = (tokenizer.encode(word).ids for word in (" cat", " dog"))
    options = {"allowed_token_ids": [cat, dog], "temperature": 50, "seed": 1}
    assert " cat cat" in ask(**options)[0]
    text = ask(**options, bad_words=["cat cat"])[0]
    assert " cat" in text and " cat cat" not in text
    assert ask(**options, bad_words=["cat", " "])[0] == " dog" * 12


def test_token_rules_narrow_a_grammar_but_never_break_it(ask):
    for banned, other in ["12", "21"]:
        assert ask(guided_regex="[12]{3}", bad_words=[banned])[0] == other * 3
    assert ask(guided_regex="yes", allowed_token_ids=[500])[::2] == ("yes", "stop")


def test_a_loop_ends_the_text(ask):
    detection = {"max_pattern_size": 3, "min_pattern_size": 2, "min_count": 3}
    assert ask(logit_bias={"500": 100}, repetition_detection=detection)[1:] == ([500] * 6, "stop")
    assert ask(repetition_detection=detection) == ask()


def test_special_tokens_are_shown_on_request(ask):
    forced = {"logit_bias": {"1": 100}, "max_tokens": 2}
    assert (ask(**forced)[0], ask(**forced, skip_special_tokens=False)[0]) == ("", "<|im_start|>" * 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
        {"json_schema": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
    ],
)
def test_every_spelling_of_a_schema_binds(tiny, fields):
    text = chat(tiny, **fields, max_tokens=400)["choices"][0]["message"]["content"]
    assert json.loads(text) in ({"city": "Paris"}, {"city": "Rome"})


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"guided_choice": ["a.b (c)", "<ü>/\\ #"]}, {"a.b (c)", "<ü>/\\ #"}),
        ({"structured_outputs": {"choice": ["x", "y"]}}, {"x", "y"}),
        ({"structured_outputs": {"regex": "x|y"}}, {"x", "y"}),
        ({"guided_grammar": 'start: "x" | "y"'}, {"x", "y"}),
        (
            {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
            {'{"city": "Paris"}', '{"city": "Rome"}'},
        ),
    ],
)
def test_other_formats(tiny, fields, texts):
    choices = complete(tiny, **fields, max_tokens=40, temperature=100, seed=1, n=12)["choices"]
    assert {choice["text"] for choice in choices} == texts


def test_a_prompt_is_truncated_on_either_side(tiny, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    for prompt in (PROMPT, ids):
        for side, kept in [(None, ids[-5:]), ("right", ids[:5])]:
            cut = complete(tiny, prompt=prompt, truncate_prompt_tokens=5, truncation_side=side)
            assert cut["choices"] == complete(tiny, prompt=kept)["choices"]
    assert chat(tiny, truncate_prompt_tokens=10**9)["choices"] == chat(tiny)["choices"]
    assert complete(tiny, prompt=[7] * 3000, truncate_prompt_tokens=-1)["usage"]["total_tokens"] == 2048


def test_prompt_logprobs_are_those_of_echo(tiny):
    prompt = tiny.post("/chat_tokenize", {"messages": QUESTION}).json()["templated_text"]
    named = {"return_tokens_as_token_ids": True, "prompt": prompt}
    echoed = complete(tiny, **named, echo=True, logprobs=2, max_tokens=0)["choices"][0]["logprobs"]["top_logprobs"]
    [choice] = complete(tiny, **named, prompt_logprobs=2, logprobs=0)["choices"]
    assert {len(top) for top in choice["logprobs"]["top_logprobs"]} == {1}
    first, *rest = scored = choice["prompt_logprobs"]
    assert first is None
    assert [{f"token_id:{id}": each["logprob"] for id, each in top.items()} for top in rest] == echoed[1:]
    assert all({1, 2} <= {each["rank"] for each in top.values()} for top in rest)
    assert chat(tiny, prompt_logprobs=2)["prompt_logprobs"] == scored
    assert [chunk.get("prompt_logprobs") for chunk in chat(tiny, prompt_logprobs=2, stream=True)[:2]] == [scored, None]


def test_fields_of_the_template(tiny):
    def prompt(messages, **fields):
        return tiny.post("/chat_tokenize", {"messages": messages, **fields}).json()["templated_text"]

    assert prompt(QUESTION, add_generation_prompt=False).endswith("city.<|im_end|>\n")
    assert prompt(QUESTION, continue_final_message=True).endswith("city.")
    for refusal in ({"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}):
        assert "assistant\nNo.<|im_end|>" in prompt([*QUESTION, {"role": "assistant", **refusal}, *QUESTION])
    begun = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    plain, echoed = (chat(tiny, messages=begun, echo=echo)["choices"][0]["message"] for echo in (False, True))
    assert echoed["content"] == "Well," + plain["content"]


def test_usage_in_every_chunk(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    for route in (chat, complete):
        counts = [chunk["usage"]["completion_tokens"] for chunk in route(tiny, stream=True, stream_options=options)]
        assert counts == sorted(counts) and counts[-1] == 12


def test_a_field_that_does_nothing_is_named(tiny):
    body = {"messages": QUESTION, **GREEDY}
    assert "x-ignored-fields" not in tiny.post("/v1/chat/completions", {**body, "use_beam_search": False}).headers
    assert tiny.post("/v1/chat/completions", {**body, "priority": 1}).headers["x-ignored-fields"] == "priority"


@pytest.mark.parametrize(
    "field", ["chat_template", "use_beam_search", "logits_processors", "prompt_embeds", "moderation", "mirostat"]
)
def test_a_field_that_would_change_the_answer_is_refused(tiny, field):
    for path, body in (("/v1/chat/completions", {"messages": QUESTION}), ("/v1/completions", {"prompt": "a"})):
        response = tiny.post(path, {**body, field: "x"})
        assert response.status_code == 422 and f"`{field}` is not supported" in response.json()["error"]


@pytest.mark.parametrize("route", [chat, complete])
def test_neighbouring_seeds_share_no_choice_and_each_choice_can_be_repeated(tiny, route):
    one, two = (route(tiny, n=8, temperature=2, seed=seed)["choices"] for seed in (1, 2))
    assert len({tuple(choice["token_ids"]) for choice in one + two}) == 16
    assert one[0]["seed"] == 1
    for choice in one:
        assert route(tiny, temperature=2, seed=choice["seed"])["choices"] == [{**choice, "index": 0}]
    streamed = [each for chunk in route(tiny, n=8, temperature=2, seed=1, stream=True) for each in chunk["choices"]]
    assert {each["index"]: each["seed"] for each in streamed if each["finish_reason"]} == {
        choice["index"]: choice["seed"] for choice in one
    }


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "`structural_tag` is not supported"),
        ({"allowed_token_ids": [10**6]}, "`allowed_token_ids` has no id"),
        ({"bad_words": "cat"}, "`bad_words`"),
    ],
)
def test_a_bad_field_is_named(tiny, fields, complaint):
    response = tiny.post("/v1/completions", {"prompt": "a", **fields})
    assert (response.status_code, complaint in response.json()["error"]) == (422, True)


@pytest.mark.parametrize("agent", [{}, {"User-Agent": "Agents/Python 1"}])
def test_an_overlong_chat_has_the_code_on_which_agents_compact(client, agent):
    messages = [{"role": "user", "content": " a" * 3000}]
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client.chat.completions.create(model="any", messages=messages, extra_headers=agent)
    assert caught.value.code == "context_length_exceeded"


def test_detokenize_undoes_tokenize(tiny):
    text = "<|im_start|>a 🦜 b"
    ids = [piece["id"] for piece in tiny.post("/tokenize", {"inputs": text}).json()]
    assert tiny.post("/detokenize", {"tokens": ids}).json() == {"prompt": text}
    assert "the model knows 0 to" in tiny.post("/detokenize", {"tokens": [10**6]}).json()["error"]


def test_the_models_own_defaults_and_speculation_change_nothing_else(tiny, tmp_path):
    """One launch for both, as a launch is slow. Its weights are `tiny`'s."""
    defaults = {"temperature": 2.5, "top_k": 7, "repetition_penalty": 1.3}
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps({**defaults, "eos_token_id": 2}))
    with Server(tmp_path, "--speculate", 3, "--threads", 1) as server:
        unset = {"temperature": None, "seed": 1}
        assert chat(server, **unset)["choices"] == chat(tiny, **defaults, seed=1)["choices"]
        assert chat(server, **unset)["choices"] != chat(tiny, **unset)["choices"]
        tokens = {"token_ids": [5, 6], "sampling_params": {"seed": 1, "max_tokens": 12}}
        trained, plain = (post(each, "/inference/v1/generate", tokens)["choices"] for each in (server, tiny))
        assert trained == plain
        assert chat(server)["system_fingerprint"] != chat(tiny)["system_fingerprint"]

        rules = {"allowed_token_ids": [2644, 2767], "bad_words": ["cat cat cat", "dog dog"], "max_tokens": 60}
        for grammar in (None, "( cat| dog)+"):
            fields = {
                **rules,
                "guided_regex": grammar,
                "repetition_penalty": 1,
                "top_k": 0,
                "temperature": 3,
                "seed": 2,
            }
            [choice] = complete(server, **fields)["choices"]
            assert [choice] == complete(tiny, **fields)["choices"]
            assert choice["text"].count(" cat") > 9 and " dog dog" not in choice["text"]
        assert server.metric("lockstep_draft_tokens_total") > 0
