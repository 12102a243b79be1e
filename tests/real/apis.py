"""One greedy chat through each API's own client, streamed or not, with the reply in one shape."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from anthropic import Anthropic
from openai import OpenAI

from lockstep.proto.client import Chat, Client

DATE = "2027-01-02"  # some templates print it


@dataclass(frozen=True)
class Question:
    messages: list
    tools: tuple = ()  # as chat completions take them
    think: bool = False

    @property
    def max_tokens(self):
        return 384 if self.think else 64

    @property
    def template_fields(self):
        return {"chat_template_kwargs": {"enable_thinking": self.think}, "template_date": DATE}


@dataclass(frozen=True)
class Reply:
    thought: str
    text: str
    calls: list  # of (name, arguments)


def chat(server, question, stream=False, **fields):
    body = {"model": "any", "messages": question.messages, "max_tokens": question.max_tokens, "temperature": 0}
    body |= {"tools": question.tools, "extra_body": question.template_fields | fields}
    with OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=None) as client:
        if stream:
            chunks = client.chat.completions.create(**body, stream=True)
            parts = [choice.delta for chunk in chunks for choice in chunk.choices]
        else:
            parts = [client.chat.completions.create(**body).choices[0].message]
    calls = []
    for call in (call for part in parts for call in part.tool_calls or ()):
        if call.function.name:
            calls.append([call.function.name, ""])
        calls[getattr(call, "index", -1)][1] += call.function.arguments or ""
    return Reply(
        "".join(getattr(part, "reasoning", None) or "" for part in parts),
        "".join(part.content or "" for part in parts),
        [(name, json.loads(arguments)) for name, arguments in calls],
    )


def responses(server, question, stream=False):
    body = {"model": "any", "input": question.messages, "max_output_tokens": question.max_tokens, "temperature": 0}
    body |= {"tools": [{"type": "function", **tool["function"]} for tool in question.tools]}
    with OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=None) as client:
        answer = client.responses.create(**body, stream=stream, extra_body=question.template_fields)
        if not stream:
            thoughts = [part.text for item in answer.output if item.type == "reasoning" for part in item.content]
            calls = [(item.name, json.loads(item.arguments)) for item in answer.output if item.type == "function_call"]
            return Reply("".join(thoughts), answer.output_text, calls)
        events = list(answer)

    def joined(kind, item=None):
        deltas = [event for event in events if event.type == f"response.{kind}.delta"]
        return "".join(event.delta for event in deltas if item is None or event.item_id == item.id)

    items = [event.item for event in events if event.type == "response.output_item.added"]
    calls = [item for item in items if item.type == "function_call"]
    calls = [(call.name, json.loads(joined("function_call_arguments", call))) for call in calls]
    return Reply(joined("reasoning_text"), joined("output_text"), calls)


def messages(server, question, stream=False):
    system, *rest = question.messages
    body = {"model": "any", "system": system["content"], "messages": rest, "max_tokens": question.max_tokens}
    body["extra_body"] = {"temperature": 0, **question.template_fields}
    body["tools"] = [
        {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
        for function in (tool["function"] for tool in question.tools)
    ]
    with Anthropic(base_url=server.url, api_key="-", max_retries=0, timeout=None) as client:
        if stream:
            with client.messages.stream(**body) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**body).content
    return Reply(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, block.input) for block in blocks if block.type == "tool_use"],
    )


def grpc(server, question, stream=False):
    prompt = Chat(question.messages, {"enable_thinking": question.think}, template_date=DATE)
    with Client(f"127.0.0.1:{server.grpc_port}") as client:
        limit = {"max_new_tokens": question.max_tokens}
        parts = list(client.stream(prompt, **limit)) if stream else [client.generate(prompt, **limit)]
    return Reply("".join(part.reasoning for part in parts), "".join(part.text for part in parts), [])


def ask_each(server, question, apis):
    """The replies by API and by whether they were streamed. They are asked for at once, so they share steps."""
    ways = [(api, stream) for api in apis for stream in (False, True)]
    with ThreadPoolExecutor(len(ways)) as pool:
        futures = {(api.__name__, stream): pool.submit(api, server, question, stream) for api, stream in ways}
    return {way: future.result() for way, future in futures.items()}
