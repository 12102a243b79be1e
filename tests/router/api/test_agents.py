"""What an agent relies on, through every chat API: reasoning, the same tokens, and a history that stays cached."""

import json

import pytest

from lockstep.proto.client import Chat, Client
from tests.support.scripted import write_scripted
from tests.support.server import Server

QUESTION = [{"role": "user", "content": "Will it rain?"}]
TEMPLATE = (
    "{# <think> #}{{ reasoning_effort }}{% for each in messages %}{{ each.role }} {{ each.reasoning_content }} "
    "{{ each.content }}\n{% endfor %}assistant\n"
)
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = write_scripted(
        tmp_path_factory.mktemp("thinker"), ["<think>", " Dark", " clouds", "</think>", "Yes"], TEMPLATE
    )
    with Server(folder, "--threads", 1, "--grpc-port", 0, "--speculate", 3) as server:
        yield server


def chat(client, **fields):
    return client.chat.completions.create(model="m", messages=QUESTION, temperature=0, max_tokens=20, **fields)


def test_a_thought_is_its_own_channel_on_every_api(thinker, connect, connect_anthropic):
    client, claude = connect(thinker), connect_anthropic(thinker)
    answer = chat(client)
    message = answer.choices[0].message
    assert (message.content, message.reasoning, message.reasoning_content) == ("Yes", "Dark clouds", "Dark clouds")
    assert answer.usage.completion_tokens_details.reasoning_tokens == 4
    deltas = [chunk.choices[0].delta for chunk in chat(client, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Dark clouds"
    assert "".join(delta.content for delta in deltas) == "Yes"

    with client.responses.stream(model="m", input=QUESTION, temperature=0) as stream:
        for response in (
            stream.get_final_response(),
            client.responses.create(model="m", input=QUESTION, temperature=0),
        ):
            assert (response.output[0].content[0].text, response.output_text) == ("Dark clouds", "Yes")
            assert response.usage.output_tokens_details.reasoning_tokens == 4

    asked = {"model": "m", "messages": QUESTION, "max_tokens": 20, "extra_body": {"temperature": 0}}
    with claude.messages.stream(**asked) as stream:
        for thought, text in (stream.get_final_message().content, claude.messages.create(**asked).content):
            assert (thought.thinking, text.text) == ("Dark clouds", "Yes")

    with Client(f"127.0.0.1:{thinker.grpc_port}") as rpc:
        reply = rpc.generate(Chat(QUESTION))
    assert (reply.reasoning, reply.text, reply.finish.reasoning_tokens) == ("Dark clouds", "Yes", 4)


def test_a_schema_waits_for_the_thought_and_a_budget_closes_it(thinker, connect):
    client = connect(thinker)
    message = chat(client, response_format=SCHEMA).choices[0].message
    assert (message.reasoning, message.content.strip()) == ("Dark clouds", "7")
    message = chat(client, extra_body={"thinking_token_budget": 1}).choices[0].message
    assert (message.reasoning, message.content) == ("Dark", "Yes")
    message = chat(client, extra_body={"separate_reasoning": False}).choices[0].message
    assert message.content == "<think> Dark clouds</think>Yes"


def test_the_effort_and_earlier_thoughts_reach_the_template(thinker):
    history = [*QUESTION, {"role": "assistant", "content": "No", "reasoning": "Sunny"}, *QUESTION]
    rendered = thinker.post("/chat_tokenize", {"messages": history, "reasoning_effort": "high"}).json()[
        "templated_text"
    ]
    assert rendered.startswith("high") and "assistant Sunny No" in rendered


def test_one_seeded_conversation_gives_the_same_tokens_through_every_api(tiny, client, connect_anthropic):
    sampling = {"temperature": 0.9, "seed": 11}
    said = client.chat.completions.create(
        model="m", messages=QUESTION, max_tokens=12, extra_body={"return_token_ids": True}, **sampling
    ).choices[0]
    response = client.responses.create(model="m", input=QUESTION, max_output_tokens=12, extra_body=sampling)
    message = connect_anthropic(tiny).messages.create(model="m", messages=QUESTION, max_tokens=12, extra_body=sampling)
    with Client(f"127.0.0.1:{tiny.grpc_port}") as rpc:
        reply = rpc.generate(Chat(QUESTION), max_new_tokens=12, **sampling)
    assert said.message.content == response.output_text == message.content[0].text == reply.text
    assert said.token_ids == [token.id for token in reply.tokens]


def chat_turn(server, history, turn):
    tools = [{"type": "function", "function": {"name": "look"}}]
    usage = server.post("/v1/chat/completions", {"messages": history, "tools": tools, "max_tokens": 1}).json()["usage"]
    call = {"id": f"c{turn}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{turn}", "content": "a b " * 20},
    ]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def responses_turn(server, history, turn):
    tools = [{"type": "function", "name": "look"}]
    usage = server.post("/v1/responses", {"input": history, "tools": tools, "max_output_tokens": 1}).json()["usage"]
    history.append({"type": "function_call", "call_id": f"c{turn}", "name": "look", "arguments": "{}"})
    history.append({"type": "function_call_output", "call_id": f"c{turn}", "output": "a b " * 20})
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def messages_turn(server, history, turn):
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", "Be brief.")]
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    usage = server.post(
        "/v1/messages", {"system": system, "messages": history, "tools": tools, "max_tokens": 1}
    ).json()["usage"]
    history.append(
        {"role": "assistant", "content": [{"type": "tool_use", "id": f"c{turn}", "name": "look", "input": {}}]}
    )
    history.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"c{turn}", "content": "a b " * 20}]}
    )
    history.append({"role": "system", "content": f"It is turn {turn}."})
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
def test_ten_turns_take_their_repeated_tokens_from_the_prefix_cache(tiny, take_turn, record_property):
    history = [{"role": "user", "content": json.dumps(take_turn.__name__)}]
    prompts, cached = zip(*(take_turn(tiny, history, turn) for turn in range(10)), strict=True)
    record_property("share", share := sum(cached[1:]) / sum(prompts[:-1]))
    assert share > 0.9
