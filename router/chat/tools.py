"""How a model writes tool calls, and how tools and earlier calls reach its prompt."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

# As transformers' templates take it: `role`, `content` as a string, and perhaps `name`, `reasoning_content`,
# `tool_call_id`, and `tool_calls` of the form {"id", "type": "function", "function": {"name", "arguments": an object}}.
ChatMessage = dict[str, Any]

_to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A reply's calls are `marker + before + CALL + between + CALL ... + after`, each CALL a JSON object."""

    marker: str  # ends the free text
    before: str = ""
    between: str
    after: str = ""
    arguments_key: str = "arguments"
    end_marker: str = ""  # a part of `between` and `after` that may be a token of its own
    marker_optional: bool = False  # a reply may also open with a bare call
    writes_ids: bool = False  # a call may end with an id of the model's own, which is dropped
    one_call_a_message: bool = False  # the template refuses a history with more
    id_prefix: str = "call_"
    id_digits: int = 24
    native: bool = True  # the template itself tells the model how to call

    def call_head(self, name: str) -> str:
        """All of a call that precedes its arguments."""
        return f'{{"name": {_to_json(name)}, "{self.arguments_key}": '

    def new_call_id(self) -> str:
        return self.id_prefix + secrets.token_hex(self.id_digits)[: self.id_digits]


HERMES = CallFormat(
    marker="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    end_marker="</tool_call>",
)
LLAMA = CallFormat(
    marker="<|python_tag|>", between="; ", arguments_key="parameters", marker_optional=True, one_call_a_message=True
)
# Mistral's templates refuse a call id that is not nine letters and digits.
MISTRAL = CallFormat(
    marker="[TOOL_CALLS]", before="[", between=", ", after="]", writes_ids=True, id_prefix="", id_digits=9
)
GENERIC = replace(HERMES, native=False)

_HOW_TO_CALL = (
    "To call a function, reply with its name and arguments in this form, once for each call:\n"
    '<tool_call>\n{"name": <function name>, "arguments": <arguments as a JSON object>}\n</tool_call>'
)


def call_format(template: str) -> CallFormat:
    """The format in which a chat template writes earlier calls, which is the one its model learnt."""
    if "<tool_call>" in template and "<function=" not in template:
        return HERMES
    if "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        return replace(MISTRAL, before=" [") if "[TOOL_CALLS] [" in template else MISTRAL
    if "<|start_header_id|>" in template and '"parameters": ' in template:
        return LLAMA
    return GENERIC


@dataclass(frozen=True, kw_only=True)
class OfferedTool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False  # refuse a schema that cannot be enforced in full

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """What one reply may call."""

    format: CallFormat
    tools: tuple[OfferedTool, ...]
    required: bool
    parallel: bool


def fit_history(messages: Sequence[ChatMessage], template: str) -> list[ChatMessage]:
    """Rewrites earlier calls and their results into a form that the template renders; most take them as they are."""
    if "tool_calls" not in template:
        messages = [_calls_as_text(message) for message in messages]
    elif call_format(template).one_call_a_message:
        messages = [part for message in messages for part in _split_calls(message)]
    return list(messages) if "tool" in template else _results_as_text(messages)


def explain_tools(messages: Sequence[ChatMessage], unlisted: Sequence[Mapping[str, Any]]) -> list[ChatMessage]:
    """Teaches the generic format, and lists the tools that the template will not.

    This joins the first message, since not every template has a system role, and so that it stays in the prefix cache
    from turn to turn.
    """
    listing = "You can call these functions:\n" + "".join(f"{_to_json(tool)}\n" for tool in unlisted)
    lesson = (listing if unlisted else "") + _HOW_TO_CALL
    first, *rest = messages
    parts = (first["content"], lesson) if first["role"] == "system" else (lesson, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def _calls_as_text(message: ChatMessage) -> ChatMessage:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [GENERIC.call_head(function["name"]) + _to_json(function["arguments"]) + "}" for function in functions]
    text = GENERIC.marker + GENERIC.before + GENERIC.between.join(calls) + GENERIC.after
    return {"role": message["role"], "content": f"{message['content']}\n{text}" if message["content"] else text}


def _split_calls(message: ChatMessage) -> list[ChatMessage]:
    return [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _results_as_text(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Each run of results becomes one user turn, as some templates insist that the roles alternate."""
    turns: list[ChatMessage] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns.extend(run)
    return turns
