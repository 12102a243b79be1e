"""POST /v1/messages, through Anthropic's client."""

from typing import Literal

import anthropic
import pydantic
import pytest

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Zürich"]}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "input_schema": SCHEMA}
CLOCK = {"name": "get_time", "input_schema": {"type": "object", "properties": {}}}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def messages(connect_anthropic, tiny):
    with connect_anthropic(tiny) as client:
        yield client.messages


def ask(seed=1, temperature=100, **options):
    sampling = {"seed": seed, "temperature": temperature}
    return {"model": "any", "messages": QUESTION, "max_tokens": 6, "extra_body": sampling, **options}


def both_ways(messages, options):
    """The message, which its stream must add up to."""
    whole = messages.create(**options)
    anthropic.types.Message.model_validate(whole.to_dict())
    with messages.stream(**options) as stream:
        joined = stream.get_final_message()
    views = [
        (
            [block.model_dump(exclude={"id"}, exclude_none=True) for block in each.content],
            (each.stop_reason, each.stop_sequence, each.usage.output_tokens),
            each.usage.input_tokens + each.usage.cache_read_input_tokens,
        )
        for each in (whole, joined)
    ]
    assert views[0] == views[1]
    return whole


def test_a_real_model_answers_and_its_prompt_can_be_counted(real, connect_anthropic):
    messages = connect_anthropic(real).messages
    prompt = {"model": "any", "system": "Be brief.", "messages": [{"role": "user", "content": "Capital of France?"}]}
    message = both_ways(messages, ask(temperature=0, max_tokens=60, **prompt))
    assert ("Paris" in message.content[0].text, message.stop_reason) == (True, "end_turn")
    assert (
        messages.count_tokens(**prompt).input_tokens
        == message.usage.input_tokens + message.usage.cache_read_input_tokens
    )


def test_the_stop_sequence_is_named(messages):
    whole = both_ways(messages, ask())
    text = whole.content[0].text
    cut = both_ways(messages, ask(stop_sequences=["never seen", text[7:12]]))
    assert (cut.content[0].text, cut.stop_sequence) == (text[:7], text[7:12])
    assert (whole.stop_reason, cut.stop_reason) == ("max_tokens", "stop_sequence")


def test_tool_choices(messages):
    def calls(seed=1, **choice):
        message = both_ways(messages, ask(seed, tools=[WEATHER, CLOCK], tool_choice=choice, max_tokens=1200))
        assert message.stop_reason == "tool_use"
        return [(block.name, block.input) for block in message.content]

    assert calls(type="tool", name="get_time") == [("get_time", {})]
    several = next(seed for seed in range(20) if len(calls(seed, type="any")) > 1)
    assert len(calls(several, type="any", disable_parallel_tool_use=True)) == 1


def test_a_call_cut_short_has_no_input(messages):
    options = ask(tools=[WEATHER], tool_choice={"type": "tool", "name": "get_weather"})
    cuts = (messages.create(**{**options, "max_tokens": count}) for count in range(4, 100, 2))
    cut = next(cut for cut in cuts if cut.content[0].type == "tool_use")
    assert (cut.content[0].input, cut.stop_reason) == ({}, "max_tokens")


def test_the_parse_helper_gets_its_model(messages):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    assert isinstance(messages.parse(**ask(max_tokens=400), output_format=Place).parsed_output, Place)


def test_blocks_make_the_prompt_that_chats_messages_do(tiny, messages):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    turns = [
        *QUESTION,
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "x"},
                text("One moment."),
                {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Paris"}},
            ],
        },
        {
            "role": "user",
            "content": [
                text("Well?"),
                {"type": "tool_result", "tool_use_id": "a", "content": [text("Down")], "is_error": True},
            ],
        },
        {"role": "system", "content": "Hurry."},
    ]
    system = [text("x-anthropic-billing-header: cch=1f3a;"), text("Be brief."), text("Be kind.")]
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    raw = messages.with_raw_response.create(**ask(temperature=0, messages=turns, system=system, tools=tools))
    assert raw.headers["x-ignored-fields"] == "tools[1]"

    call = {"id": "a", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
    turns = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *QUESTION,
        {"role": "assistant", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: Down"},
        {"role": "user", "content": "Well?"},
        {"role": "system", "content": "Hurry."},
    ]
    tools = [{"function": {**WEATHER, "parameters": SCHEMA}}]
    chat = tiny.post("/v1/chat/completions", {"messages": turns, "tools": tools, "max_tokens": 6, "temperature": 0})
    assert raw.parse().content[0].text == chat.json()["choices"][0]["message"]["content"]
    assert raw.headers["x-compute-characters"] == chat.headers["x-compute-characters"]


def test_the_key_may_come_in_either_header(guarded, connect_anthropic):
    for key in ({"api_key": guarded.key}, {"auth_token": guarded.key}):
        assert connect_anthropic(guarded, **key).messages.count_tokens(model="any", messages=QUESTION).input_tokens
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        connect_anthropic(guarded, api_key="wrong").messages.create(**ask())


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, r"`messages\[0\].content\[0\]`.*images"),
        ({"messages": [{"role": "user", "content": []}]}, "no message"),
        ({"messages": [{"role": "user", "content": " a" * 3000}]}, "prompt is too long"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "get_rich"}}, "get_rich"),
    ],
)
def test_a_refusal_has_anthropics_status_and_shape(messages, fields, complaint):
    with pytest.raises(anthropic.BadRequestError, match=complaint) as caught:
        messages.create(**ask(**fields), stream=True)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
