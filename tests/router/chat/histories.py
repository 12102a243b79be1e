"""Random conversations, as each API's clients send them. Every text is a word of its own, to look for in a prompt."""

import json
from dataclasses import dataclass, field
from itertools import count

from lockstep.router.api.anthropic.bodies import MessagesRequest
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.api.responses.body import ResponseRequest
from lockstep.router.chat.probes import EFFORTS
from lockstep.router.http.bodies import validate

SCHEMAS = [
    {"type": "string", "description": "A text"},
    {"type": ["integer", "null"]},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"anyOf": [{"type": "array"}, {"const": 3}]},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": {"type": "object", "properties": {"items": {}, "type": True}}},
    {"type": "object", "additionalProperties": {"type": "number"}},
    {"$ref": "#/$defs/place"},
    {},
    True,
]
ARGUMENTS = [{}, {"city": "Paris", "days": [1, None], "options": {"a": True}}]
ODD_ARGUMENTS = ['{"city": "Par', "[1]", "3", ""]


@dataclass
class Turn:
    role: str
    text: str
    thought: str = ""
    calls: list = field(default_factory=list)  # each an id, a name and arguments
    call_id: str = ""


class History:
    def __init__(self, random):
        self._random, self._numbers = random, count()
        self.tools = [self._tool(name) for name in ("look", "find")[: random.choice([0, 1, 2, 2])]]
        self.effort = random.choice([None, None, *EFFORTS])
        self.turns = [self._said("system") for _ in range(random.choice([0, 0, 1, 1, 2]))]
        for _ in range(random.randrange(not self.turns, 6)):
            role = random.choice(["user", "user", "user", "assistant", "system", "tool", "calls", "calls", "calls"])
            self.turns += self._exchange() if role == "calls" else [self._said(role)]
        if self.turns[-1].role == "assistant" and not self.turns[-1].calls:  # that would be continued
            self.turns.append(self._said("user"))

    def _word(self, chance=1):
        return f"w{next(self._numbers)}w" if self._random.random() < chance else ""

    def _said(self, role):
        return Turn(role, self._word(0.85), self._word(0.3 * (role == "assistant")), call_id=self._word())

    def _exchange(self):
        random = self._random
        ids = random.choice([["call_0"] * 3, ["a1b2c3d4e", "toolu_01", "x" * 40], [self._word() for _ in range(3)]])
        calls = [(id, self._word(), random.choice(ARGUMENTS * 4 + ODD_ARGUMENTS)) for id in ids[: random.randint(1, 3)]]
        after = [Turn("tool", self._word(0.9), call_id=id) for id, _, _ in calls if random.random() < 0.85]
        if random.random() < 0.3:
            after += [self._said(random.choice(["user", "system"]))] * random.randrange(2)
            random.shuffle(after)
        return [Turn("assistant", self._word(0.5), self._word(0.5), calls), *after]

    def _tool(self, name):
        properties = dict(zip(("a", "items", "type"), self._random.sample(SCHEMAS, 3), strict=True))
        full = {"type": "object", "properties": properties, "required": ["a"], "$defs": {"place": {"type": "string"}}}
        parameters = self._random.choice([None, {}, {"type": "object"}, full, full, full])
        return {"name": name, "description": self._random.choice([None, "Does it"]), "parameters": parameters}


def _as_json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def over_chat(turns, tools=(), effort=None):
    messages = [
        {
            "role": turn.role,
            "content": turn.text or (None if turn.role == "assistant" else ""),
            "reasoning_content": turn.thought or None,
            "tool_calls": [{"id": i, "function": {"name": n, "arguments": _as_json(a)}} for i, n, a in turn.calls],
            "tool_call_id": turn.call_id if turn.role == "tool" else None,
        }
        for turn in turns
    ]
    body = {"messages": messages, "tools": [{"function": tool} for tool in tools], "reasoning_effort": effort}
    return validate(ChatRequest, body).to_conversation()


def over_messages(turns, tools=(), effort=None):
    messages = []
    for turn in turns:
        blocks = [{"type": "thinking", "thinking": turn.thought}] * bool(turn.thought)
        blocks += [{"type": "text", "text": turn.text}] * bool(turn.text or not turn.calls)
        blocks += [
            {"type": "tool_use", "id": id, "name": name, "input": arguments if isinstance(arguments, dict) else {}}
            for id, name, arguments in turn.calls
        ]
        if turn.role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": turn.call_id, "content": blocks}]
        messages.append({"role": "user" if turn.role == "tool" else turn.role, "content": blocks})
    tools = [{**tool, "input_schema": tool["parameters"]} for tool in tools]
    body = {"messages": messages, "tools": tools, "output_config": {"effort": effort}}
    return validate(MessagesRequest, body).to_conversation()


def over_responses(turns, tools=(), effort=None):
    items = []
    for turn in turns:
        if turn.role == "tool":
            items.append({"type": "function_call_output", "call_id": turn.call_id, "output": turn.text})
            continue
        items += [{"type": "reasoning", "content": [{"type": "text", "text": turn.thought}]}] * bool(turn.thought)
        items += [{"role": turn.role, "content": turn.text}] * bool(turn.text or not turn.calls)
        items += [
            {"type": "function_call", "call_id": i, "name": n, "arguments": _as_json(a)} for i, n, a in turn.calls
        ]
    body = {"input": items, "tools": [{"type": "function", **tool} for tool in tools], "reasoning": {"effort": effort}}
    return validate(ResponseRequest, body).to_conversation()


APIS = (over_chat, over_messages, over_responses)
