"""POST /v1/responses, through OpenAI's client and the Agents SDK."""

import asyncio
import json
import re
from typing import Literal

import agents
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris", "Zürich"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "description": "The weather in a city", "parameters": PARAMETERS}
CLOCK = {"type": "function", "name": "get_time"}
HOT = {"model": "any", "input": "Hi", "temperature": 100, "max_output_tokens": 1200, "extra_body": {"seed": 1}}
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)
# Open Responses requires each of these, if only as null.
REQUIRED = """id object created_at completed_at status incomplete_details model previous_response_id instructions output
error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty top_logprobs
temperature reasoning usage max_output_tokens max_tool_calls store background service_tier metadata safety_identifier
prompt_cache_key"""


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    capital: bool


def say(role, content, **more):
    return {"type": "message", "role": role, "content": content, **more}


def custom(definition, syntax="lark"):
    return {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def checked(server, body):
    """The response, whose every event has the shape that OpenAI's types declare."""
    reply = server.post("/v1/responses", body)
    assert reply.status_code == 200, reply.text
    if body.get("stream"):
        *frames, done, _ = reply.content.decode().split("\n\n")
        assert done == "data: [DONE]"
        for number, frame in enumerate(frames):
            name, data = frame.split("\n")
            event = json.loads(data.removeprefix("data: "))
            assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
            EVENTS.validate_python(event)
    whole = event["response"] if body.get("stream") else reply.json()
    assert set(REQUIRED.split()) <= whole.keys()
    return Response.model_validate(whole)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"input": [say("user", "Say hello.")]}, "message"),
        ({"input": [say("user", "Say hello.")], "stream": True}, "message"),
        ({"input": [say("system", "Answer in one word."), say("user", "Say hello.")]}, "message"),
        ({"input": [say("user", "I am Ada."), say("assistant", "Hello, Ada."), say("user", "Who am I?")]}, "message"),
        (
            {
                "input": [
                    say("assistant", "I will look.", phase="commentary"),
                    say("assistant", "It is four.", phase="final_answer"),
                    say("user", "Say only the number."),
                ]
            },
            "message",
        ),
        ({"input": "What is the weather in Paris?", "tools": [WEATHER], "tool_choice": "required"}, "function_call"),
    ],
)
def test_the_stateless_scenarios_of_open_responses(real, fields, kind):
    response = checked(real, {"model": "any", "temperature": 0, "max_output_tokens": 200, **fields})
    assert (response.status, response.output[0].type) == ("completed", kind)


def test_the_stream_helper_sees_the_unstreamed_calls(client):
    options = {**HOT, "tools": [WEATHER, CLOCK], "tool_choice": "required"}
    for seed in range(20):
        options["extra_body"] = {"seed": seed}
        if len((whole := client.responses.create(**options)).output) > 1:
            break
    with client.responses.stream(**options) as stream:
        grown = {event.item_id: event.snapshot for event in stream if event.type.endswith("arguments.delta")}
        joined = stream.get_final_response().output
    assert [(item.name, item.arguments) for item in joined] == [(item.name, item.arguments) for item in whole.output]
    assert grown == {item.id: item.arguments for item in joined} and len(grown) > 1


def test_logprobs_are_those_of_chat_and_a_cut_text_is_incomplete(tiny, client):
    messages = [{"role": "user", "content": "Hi"}]
    chat = client.chat.completions.create(
        model="", messages=messages, max_tokens=6, seed=1, logprobs=True, top_logprobs=2
    )
    body = {"input": "Hi", "max_output_tokens": 6, "seed": 1, "top_logprobs": 2}
    for response in (checked(tiny, body), checked(tiny, {**body, "stream": True})):
        [item] = response.output
        assert (response.status, item.status, response.incomplete_details.reason) == (
            *["incomplete"] * 2,
            "max_output_tokens",
        )
        assert [each.to_dict() for each in item.content[0].logprobs] == chat.choices[0].logprobs.to_dict()["content"]


def test_the_parse_helper_gets_its_model(client):
    assert isinstance(client.responses.parse(**HOT, text_format=Place).output_parsed, Place)


def test_hosted_tools_are_skipped_and_a_namespace_comes_back(client):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "home", "description": "", "tools": [CLOCK]}]
    raw = client.responses.with_raw_response.create(**HOT, tools=tools, tool_choice="required")
    call = raw.parse().output[0]
    assert (call.namespace, call.name, raw.headers["x-ignored-fields"]) == ("home", "get_time", "tools[0]")


def test_items_make_the_prompt_that_chats_messages_do(tiny):
    function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "web_search_call", "id": "ws_1"},
        say("assistant", [{"type": "output_text", "text": "One moment."}]),
        *({"type": "function_call", "call_id": id, **function} for id in "ab"),
        *({"type": "function_call_output", "call_id": id, "output": f"Sunny {id}"} for id in "ab"),
        say("developer", "Hurry."),
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "content": "One moment.",
            "tool_calls": [{"id": id, "function": function} for id in "ab"],
        },
        *({"role": "tool", "tool_call_id": id, "content": f"Sunny {id}"} for id in "ab"),
        {"role": "system", "content": "Hurry."},
    ]
    body = {"input": items, "instructions": "Be brief.", "tools": [WEATHER], "max_output_tokens": 4, "top_logprobs": 1}
    [item] = checked(tiny, {**body, "seed": 1}).output
    body = {"messages": messages, "tools": [{"function": WEATHER}], "max_tokens": 4, "logprobs": True, "seed": 1}
    expected = tiny.post("/v1/chat/completions", body).json()["choices"][0]["logprobs"]["content"]
    assert [each.logprob for each in item.content[0].logprobs] == [each["logprob"] for each in expected]


EDIT = r"""
start: "Begin" LF line~1..3 "End"
line: ("+" | "-") /[a-c"\\é😀]{1,4}/ LF -> changed
%import common.LF
"""


@pytest.mark.parametrize(
    ("tool", "pattern"),
    [(custom(EDIT), r'Begin\n([+-][a-c"\\é😀]{1,4}\n){1,3}End'), (custom(r"^\t[xy]$", "regex"), r"\t[xy]")],
)
def test_a_custom_tool_is_called_with_a_text_of_its_grammar(tiny, client, tool, pattern):
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "namespace", "name": "functions", "tools": [tool]}],
    }
    for seed in range(4):
        body = {
            "input": [added, say("user", "Go")],
            "tool_choice": {"type": "custom", "name": "edit"},
            "temperature": 100,
        }
        [call] = checked(tiny, {**body, "seed": seed, "stream": True}).output
        assert (call.type, call.namespace, call.name) == ("custom_tool_call", "functions", "edit")
        assert re.fullmatch(pattern, call.input)
        events = list(client.responses.create(**body, model="any", stream=True, extra_body={"seed": seed}))
        *deltas, done = (event for event in events if event.type.startswith("response.custom_tool_call_input"))
        assert "".join(event.delta for event in deltas) == done.input == call.input


def same_prompt(server, one, other):
    """Compares the logprobs of what follows each."""
    fields = {"max_output_tokens": 3, "top_logprobs": 1, "temperature": 0}
    first, second = (checked(server, {**body, **fields}).output[0].content for body in (one, other))
    return first == second


def test_a_custom_call_is_a_function_call_to_the_model(tiny):
    def history(kind, **fields):
        call = {"type": kind, "call_id": "a", "name": "edit", **fields}
        return {"input": [say("user", "Go"), call, {"type": f"{kind}_output", "call_id": "a", "output": "Done"}]}

    function = history("function_call", arguments=json.dumps({"input": "a\nb"}))
    assert same_prompt(tiny, history("custom_tool_call", input="a\nb", namespace="functions"), function)
    assert not same_prompt(tiny, history("custom_tool_call", input="a"), function)


def test_no_item_or_part_of_a_history_ends_a_conversation(tiny):
    image = {"type": "input_image", "image_url": "data:,"}
    items = [
        {"type": "compaction", "encrypted_content": "gAAA"},
        say("user", [image]),
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {"type": "local_shell_call", "call_id": "s", "action": {}},
        {"type": "of_next_year"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{"},
        {"type": "function_call_output", "call_id": "a", "output": [image, {"type": "encrypted_content"}]},
    ]
    reply = tiny.post("/v1/responses", {"input": items, "max_output_tokens": 1})
    assert (reply.status_code, reply.headers["x-ignored-fields"]) == (200, "input[0], input[3], input[4]")
    assert not same_prompt(tiny, {"input": items}, {"input": items[1:]})  # the model is told of the summary


def test_an_agent_reads_the_task_that_another_gave_it(tiny):
    def task(text):
        return {
            "input": [{"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": text}]}]
        }

    assert same_prompt(tiny, task("Count the files."), {"input": "Count the files."})
    assert same_prompt(tiny, task("gAAAAAB1"), task("gAAAAAB2"))


def test_items_change_the_tools_and_the_format(tiny):
    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    clock, question = {"type": "function", "name": "get_time"}, say("user", "Hi")
    for changes, tools in [
        ([{"type": "additional_tools", "tools": [CLOCK]}] * 2, [WEATHER, CLOCK]),
        ([update(replace=[{"definition": CLOCK}])], [CLOCK]),
        ([update(add=[{"definition": CLOCK}]), update(remove=[clock])], [WEATHER]),
        ([update(add=[{"definition": CLOCK}]), update(replace=[{"reference": clock}])], [CLOCK]),
    ]:
        assert same_prompt(tiny, {"input": [*changes, question], "tools": [WEATHER]}, {"input": "Hi", "tools": tools})
    seven = {"type": "configuration_update", "text": {"format": {"type": "json_schema", "schema": {"enum": [7]}}}}
    assert checked(tiny, {"input": [seven, question], "temperature": 0}).output_text.strip() == "7"


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_calls_a_tool_and_then_answers(real, model, streamed):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)  # or so small a model might call for ever
    def get_weather(city: Literal["Paris", "Rome"]) -> str:
        asked.append(city)
        return "Sunny"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{real.url}/v1", api_key="-", max_retries=0) as client:
            settings = agents.ModelSettings(tool_choice="get_weather", temperature=0, max_tokens=400)
            agent = agents.Agent("weather", tools=[get_weather], model=model("any", client), model_settings=settings)
            if not streamed:
                return await agents.Runner.run(agent, "Weather?")
            result = agents.Runner.run_streamed(agent, "Weather?")
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` is not supported"),
        ({"background": True}, "`background` is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"`input\[0\]`.*item_reference"),
        ({"input": [say("user", [{"type": "input_image", "image_url": "x"}])]}, r"`input\[0\].content\[0\]`.*images"),
        ({"input": [say("user", "Hi"), {"type": "compaction_trigger"}]}, "`compaction_trigger` is not supported"),
        ({"tools": [custom('start: "(" start ")" | "x"')]}, "`format` of tool `edit`: the rule `start` is recursive"),
        ({"tools": [CLOCK, CLOCK]}, "the same name"),
        ({"input": [], "tools": [CLOCK]}, "no message"),
        ({"tools": [{"type": "function"}]}, r"`tools\[0\].name` is required"),
        ({"input": " a" * 3000}, "must be <= 2048"),
    ],
)
def test_a_refusal_is_a_400_that_names_its_cause(client, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint) as caught:
        client.responses.create(**{**HOT, **fields}, stream=True)
    assert (caught.value.code == "context_length_exceeded") == ("2048" in complaint)
