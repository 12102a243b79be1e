"""Tool calls through OpenAI's client: in the generic format, and in one that a template brings."""

import json

import huggingface_hub
import openai
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris", "Zürich"]}}, "required": ["city"]},
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
VALID_CALLS = [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Zürich"}), ("get_time", {})]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}
RESULT = {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "get_weather", "content": "21 degrees"}

MISTRAL_LIKE = """\
{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}{% endif %}{{ greeting }}
{%- for message in messages %}
  {%- if message.tool_calls %}[TOOL_CALLS] [{{ message.tool_calls | tojson }}]
  {%- elif message.role == "tool" %}[TOOL_RESULTS] {{ message.tool_call_id }} {{ message.name }} {{ message.content }}
  {%- elif message.role == "user" %}[INST] {{ message.content }}[/INST]
  {%- else %}{{ raise_exception("Only user and tool roles are supported") }}{% endif %}
{%- endfor %}"""


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Its marker is a special token, id 3, and its tokenizer is of SentencePiece's kind."""
    folder = tmp_path_factory.mktemp("mistral")
    write_checkpoint(folder, vocab_size=400, tokenizer="sentencepiece", special_tokens=["[TOOL_CALLS]"])
    (folder / "chat_template.jinja").write_text(MISTRAL_LIKE)
    with Server(folder, "--threads", 1) as server:
        yield server


@pytest.fixture(params=["tiny", "mistral"])
def any_client(request, connect):
    return connect(request.getfixturevalue(request.param))


def ask(**options):
    # This hot, a random model chooses evenly among all that the grammar allows.
    defaults = {"model": "any", "messages": QUESTION, "tools": [WEATHER, CLOCK], "temperature": 100, "seed": 1}
    return {**defaults, "max_tokens": 1200, **options}


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def templated(server, messages, **fields):
    response = server.post("/chat_tokenize", {"messages": messages, **fields})
    assert response.status_code == 200, response.text
    return response.json()["templated_text"]


def test_with_a_response_format_a_reply_is_that_text_or_calls(any_client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": schema | {"additionalProperties": False}},
    }
    reply = any_client.chat.completions.create(**ask(response_format=shape, parallel_tool_calls=False, n=16))
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "tool_calls"}
    for choice in reply.choices:
        if choice.message.tool_calls:
            assert not choice.message.content and calls_of(choice)[0] in VALID_CALLS
        else:
            assert json.loads(choice.message.content) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize("tool_choice", [{"type": "function", "function": {"name": "get_weather"}}, "get_weather"])
def test_a_named_tool_is_called_once(any_client, tool_choice):
    reply = any_client.chat.completions.create(**ask(tool_choice=tool_choice, n=4))
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    for choice in reply.choices:
        assert calls_of(choice) in ([VALID_CALLS[0]], [VALID_CALLS[1]])
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_required_calls_may_be_several_and_stream_to_the_same(any_client):
    options = ask(tool_choice="required", n=16)
    whole = any_client.chat.completions.create(**options)
    with any_client.chat.completions.stream(**options) as stream:
        joined = stream.get_final_completion()
    calls = [calls_of(choice) for choice in whole.choices]
    assert [calls_of(choice) for choice in joined.choices] == calls
    assert max(map(len, calls)) > 1
    assert all(call in VALID_CALLS for each in calls for call in each)
    assert {choice.finish_reason for choice in (*whole.choices, *joined.choices)} == {"tool_calls"}
    ids = [call.id for choice in (*whole.choices, *joined.choices) for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)

    single = any_client.chat.completions.create(**options, parallel_tool_calls=False)
    assert {len(choice.message.tool_calls) for choice in single.choices} == {1}


def test_a_call_cut_short_says_length(client):
    tokens = client.chat.completions.create(**ask(tool_choice="get_weather")).usage.completion_tokens
    cut = client.chat.completions.create(**ask(tool_choice="get_weather", max_tokens=tokens - 2)).choices[0]
    assert cut.finish_reason == "length"


def test_auto_allows_plain_text(client):
    options = ask(messages=[{"role": "user", "content": "Good morning"}], tools=[WEATHER], temperature=0, max_tokens=8)
    choice = client.chat.completions.create(**options).choices[0]
    assert choice.message.content
    assert choice.message.tool_calls is None
    chunks = client.chat.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content


def test_auto_calls_once_the_model_writes_its_marker(mistral, connect):
    choice = (
        connect(mistral)
        .chat.completions.create(**ask(logit_bias={3: 100}, temperature=1, parallel_tool_calls=False))
        .choices[0]
    )
    [call] = calls_of(choice)
    assert call in VALID_CALLS
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert len(choice.message.tool_calls[0].id) == 9


def test_a_real_model_fills_in_free_arguments_for_the_hubs_client(real):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": {**WEATHER["function"], "parameters": parameters}}
    hub = huggingface_hub.InferenceClient(real.url)
    reply = hub.chat_completion(QUESTION, tools=[tool], tool_choice="get_weather", temperature=0, max_tokens=60)
    assert calls_of(reply.choices[0]) == [("get_weather", {"city": "Paris"})]


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_template_without_tools_gets_calls_and_results_as_text(tiny, client, content):
    history = [*QUESTION, {"role": "assistant", "tool_calls": [CALL], **content}, RESULT]
    prompt = templated(tiny, history, tools=[WEATHER], tool_prompt="Be brief.")
    assert json.dumps(WEATHER, ensure_ascii=False) in prompt
    assert '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>' in prompt
    assert "user\nThe function returned:\n21 degrees\n" in prompt and "words.\n---\nBe brief." in prompt
    assert "None" not in prompt
    assert client.chat.completions.create(**ask(messages=history, max_tokens=1)).usage.completion_tokens == 1


def test_a_template_with_tools_gets_the_structures_intact(mistral):
    history = [*QUESTION, {"role": "assistant", "tool_calls": [CALL]}, RESULT]
    parsed_call = {**CALL, "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
    assert templated(mistral, history, tools=[WEATHER], chat_template_kwargs={"greeting": " Hi "}) == (
        f"[AVAILABLE_TOOLS] {json.dumps([WEATHER], ensure_ascii=False)} Hi [INST] {QUESTION[0]['content']}[/INST]"
        f"[TOOL_CALLS] [{json.dumps([parsed_call])}][TOOL_RESULTS] a1b2c3d4e get_weather 21 degrees"
    )


def test_a_templates_own_complaint_reaches_the_client(mistral):
    response = mistral.post(
        "/v1/chat/completions", {"messages": [{"role": "assistant", "content": "Hi"}, *QUESTION], "stream": True}
    )
    assert (response.status_code, response.json()["error_type"]) == (422, "template_error")
    assert "Only user and tool roles" in response.json()["error"]


def test_tool_choice_none_hides_the_tools(tiny):
    assert templated(tiny, QUESTION, tools=[WEATHER], tool_choice="none") == templated(tiny, QUESTION)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tool_choice": "get_rich"}, '"get_rich" not found'),
        ({"tool_choice": "required", "tools": []}, "`tools` is empty"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "colour"}}}}}]}, "colour"),
        ({"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {"const": {}}}}}]}, "not"),
    ],
)
def test_bad_tools_are_refused(tiny, fields, complaint):
    response = tiny.post("/v1/chat/completions", ask(**fields))
    assert response.status_code == 422
    assert complaint in response.json()["error"]
