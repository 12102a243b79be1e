"""POST /v1/chat/completions, through the clients of OpenAI, the hub and TGI."""

import json
import socket
from typing import Literal

import huggingface_hub
import openai
import pydantic
import pytest
import text_generation

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def chat(client):
    def chat(messages=QUESTION, **options):
        options = {"model": "any", "max_tokens": 8, "temperature": 0, **options}
        return client.chat.completions.create(messages=messages, **options)

    return chat


def forced(pattern):
    return {"response_format": {"type": "regex", "value": pattern}, "max_tokens": 40}


def text_of(reply):
    if isinstance(reply, openai.Stream):
        choices = [chunk.choices[0] for chunk in reply]
        return "".join(choice.delta.content for choice in choices), choices[-1].finish_reason
    return reply.choices[0].message.content, reply.choices[0].finish_reason


@pytest.mark.filterwarnings("ignore::DeprecationWarning:text_generation")
def test_three_clients_get_one_answer_from_a_real_model(real, connect):
    options = {"max_tokens": 20, "temperature": 0}
    reply = connect(real).chat.completions.create(model="gpt-4", messages=QUESTION, **options)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    answer, reason = text_of(reply)
    assert "Paris" in answer
    assert (reason, reply.model) == ("stop", real.get("/info").json()["model_id"])

    hub = huggingface_hub.InferenceClient(real.url, token="hf_unasked")
    assert hub.chat_completion(QUESTION, **options).choices[0].message.content == answer
    assert (
        "".join(chunk.choices[0].delta.content for chunk in hub.chat_completion(QUESTION, stream=True, **options))
        == answer
    )

    old = text_generation.Client(real.url, timeout=240).chat(QUESTION, **options)
    assert (old.choices[0].message.content, old.model) == (answer, real.get("/info").json()["model_id"])


def test_the_stream_helper_accumulates_the_unstreamed_reply(client, chat):
    options = {"temperature": 1, "seed": 5, "n": 2, "logprobs": True, "top_logprobs": 3, **forced("[a-z]{6}")}
    whole = chat(**options)
    with client.chat.completions.stream(
        model="any", messages=QUESTION, stream_options={"include_usage": True}, **options
    ) as stream:
        joined = stream.get_final_completion()
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert (ours.logprobs.content, ours.finish_reason) == (theirs.logprobs.content, "stop")
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert whole.choices[0].message.content != whole.choices[1].message.content


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_chat_is_completion_of_the_templated_text(tiny, client, chat):
    prompt = tiny.post("/chat_tokenize", {"messages": QUESTION}).json()["templated_text"]
    assert prompt.endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    completion = client.completions.create(model="any", prompt=prompt, max_tokens=8, temperature=0, logprobs=0)
    reply = chat(logprobs=True, max_tokens=99, max_completion_tokens=8)
    assert text_of(reply) == (completion.choices[0].text, "length")
    assert [token.logprob for token in reply.choices[0].logprobs.content] == completion.choices[
        0
    ].logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("output", "stop", "expected"),
    [
        ("red green blue pink", "green blue", "red "),
        ("red green blue pink", ["green black"], "red green blue pink"),
        ("red green", ["green black"], "red green"),
        ("a🦜b龘c\u2028d", None, "a🦜b龘c\u2028d"),
    ],
)
def test_text_ends_before_a_stop_and_loses_nothing_else(chat, output, stop, expected, stream):
    assert text_of(chat(stop=stop, stream=stream, **forced(output))) == (expected, "stop")


def test_logprob_bytes_join_to_the_text(chat):
    tokens = chat(logprobs=True, **forced("a🦜b")).choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "a🦜b"
    [choice] = chat(logprobs=True, extra_body={"return_token_ids": True}, **forced("a🦜b")).choices
    assert choice.logprobs.content[:-1] == tokens
    assert (choice.logprobs.content[-1].token, len(choice.token_ids)) == ("<|im_end|>", len(tokens) + 1)


def test_top_logprobs_are_valid_json_where_a_grammar_allows_one_token(tiny):
    response = tiny.post(
        "/v1/chat/completions", {"messages": QUESTION, "logprobs": True, "top_logprobs": 5, **forced("a")}
    )
    reply = json.loads(response.text, parse_constant=pytest.fail)
    for token in reply["choices"][0]["logprobs"]["content"]:
        scores = [other["logprob"] for other in token["top_logprobs"]]
        assert len(scores) == 5
        assert scores == sorted(scores, reverse=True)
        assert token["logprob"] <= scores[0] < 0


def test_content_may_be_text_parts_but_an_image_is_refused_unfetched(chat):
    parts = [{"type": "text", "text": "What is the capital "}, {"type": "text", "text": "of France?"}]
    assert text_of(chat([{"role": "user", "content": parts}])) == text_of(chat())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"}}
        with pytest.raises(openai.UnprocessableEntityError, match=r"messages\[0\].content\[0\].*images"):
            chat([{"role": "user", "content": [image]}])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "place", "strict": True, "schema": SCHEMA}},
        {"type": "json_schema", "value": {"name": "place", "schema": SCHEMA}},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
    ],
)
def test_every_spelling_of_a_schema_is_enforced(chat, response_format):
    text, reason = text_of(chat(response_format=response_format, max_tokens=400))
    assert (json.loads(text) in ({"city": "Paris"}, {"city": "Rome"}), reason) == (True, "stop")


def test_formats_without_a_schema(chat):
    assert text_of(chat(response_format={"type": "text"})) == text_of(chat())
    assert text_of(chat(response_format={"type": "json_object"}))[0].startswith("{")


def test_the_parse_helper_gets_its_model(client):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        capital: bool

    reply = client.chat.completions.parse(model="any", messages=QUESTION, response_format=Place, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Place)


def test_a_chat_with_no_limit_fills_the_context(tiny, chat):
    def asking(words):
        return [{"role": "user", "content": " a" * words}]

    overhead = len(tiny.post("/chat_tokenize", {"messages": asking(1)}).json()["tokenize_response"]) - 1
    reply = chat(asking(2044 - overhead), max_tokens=None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2044, 4)
    with pytest.raises(openai.UnprocessableEntityError, match="2048"):
        chat(asking(2044 - overhead), max_tokens=5, stream=True)


def test_every_optional_field_may_be_null(tiny):
    fields = tiny.get("/api-doc/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]
    body = dict.fromkeys(fields) | {"messages": [{**QUESTION[0], "name": None, "tool_calls": None}], "max_tokens": 1}
    assert len(body) > 20
    assert tiny.post("/v1/chat/completions", body).status_code == 200


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user"}]}, "`content` is required"),
        ({"max_tokens": 0}, "`max_tokens`"),
        ({"top_logprobs": 6, "logprobs": True}, "`top_logprobs` must be <= 5"),
        ({"chat_template_kwargs": {"messages": []}}, "`chat_template_kwargs`"),
        ({"response_format": {"type": "json_schema"}}, "`json_schema.schema`"),
        ({"response_format": {"type": "json", "value": {"type": "colour"}}}, "colour"),
        ({"functions": [{"name": "old"}]}, "use `tools`"),
    ],
)
def test_a_bad_request_names_its_field(tiny, fields, complaint):
    response = tiny.post("/v1/chat/completions", {"messages": QUESTION, "stream": True, **fields})
    assert response.status_code == 422
    assert complaint in response.json()["error"]


def test_a_thought_has_its_own_field_unless_the_raw_text_is_asked_for(client):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]

    def ask(stream=False, **extra):
        options = {"model": "any", "messages": messages, "max_tokens": 6, "temperature": 0}
        return client.chat.completions.create(**options, stream=stream, extra_body=extra)

    plain, split = (ask(**extra).choices[0].message for extra in ({"separate_reasoning": False}, {}))
    assert not plain.model_extra and plain.content.strip()
    assert (split.content, split.reasoning, split.reasoning_content) == ("", *[plain.content.strip()] * 2)
    deltas = [chunk.choices[0].delta for chunk in ask(True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == split.reasoning
    assert {delta.content for delta in deltas} == {""}
