"""The items of a request's `input`, and what each adds to the conversation."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from lockstep.router.api.common.content import TextOrRefusal, as_content, as_role, earlier_call
from lockstep.router.api.common.unreadable import BY_MEDIUM, TEXT, Media
from lockstep.router.api.responses.custom import ARGUMENT
from lockstep.router.api.responses.tools import full_name
from lockstep.router.api.responses.updates import AddedTools, ConfigurationUpdate
from lockstep.router.chat.messages import Call, Message, said
from lockstep.router.http.bodies import Body, Items, JsonObject, optional

_ENCRYPTED = "gAAAAA"  # how a Fernet token begins
_COMPACTED = "[Left out: a summary of the earlier conversation, which this model cannot read.]"


class InputPart(TextOrRefusal):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"] = Field(
        description="Any of these is read as text."
    )


Parts = Items[Annotated[Annotated[InputPart, TEXT] | Media, BY_MEDIUM]]


class InputMessage(Body):
    type: Literal["message"] | None = optional("May be left out.")
    role: Literal["system", "developer", "user", "assistant"] = Field(description="`developer` is read as `system`.")
    content: str | Parts = Field(description="Text and images.")
    status: str | None = optional("A final assistant message is continued if it is `incomplete` or `in_progress`.")


class InputReasoning(Body):
    type: Literal["reasoning"] = Field(description="The thought before the assistant's next item.")
    content: Parts | None = optional("Its text.")
    summary: Parts | None = optional("Stands in for a missing `content`.")


class _EarlierCall(Body):
    call_id: str | None = optional("Its output names this.")
    name: str = Field(description="Of the tool.")
    namespace: str | None = optional("Of the tool, if it is in one.")


class InputCall(_EarlierCall):
    type: Literal["function_call"] = Field(description="A call that the assistant made.")
    arguments: str | JsonObject | None = optional("JSON.")


class InputCustomCall(_EarlierCall):
    type: Literal["custom_tool_call"] = Field(description="A call of a custom tool.")
    input: str = Field(description="The text that it was given.")


class InputCallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"] = Field(description="The result of a call.")
    call_id: str | None = optional("Of that call.")
    output: str | Parts | None = optional("Text and images.")


def _as_written(parts: Any) -> Any:
    """Codex takes the task that a model gave to another agent for encrypted, as it is only if OpenAI wrote it."""
    if not isinstance(parts, list):
        return parts
    texts = (part.get("encrypted_content") if isinstance(part, dict) else None for part in parts)
    return [
        {"type": "input_text", "text": text} if isinstance(text, str) and not text.startswith(_ENCRYPTED) else part
        for part, text in zip(parts, texts, strict=True)
    ]


class AgentMessage(Body):
    type: Literal["agent_message"] = Field(description="From another of Codex's agents. Read as the user's.")
    content: Annotated[str | Parts, BeforeValidator(_as_written)] = Field(description="Text.")


class Compaction(Body):
    type: Literal["compaction", "compaction_summary", "context_compaction"] = Field(
        description="Another server's encrypted summary. The model is told that it was left out."
    )


class SkippedItem(Body):
    type: str = Field(description="Any other kind, such as `web_search_call`. The model does not see it.")


_KINDS = {
    "message": "a message",
    "reasoning": "a thought",
    "function_call": "a call",
    "custom_tool_call": "a custom call",
    "configuration_update": "an update",
    "agent_message": "an agent's message",
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "a result"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "more tools"),
    **dict.fromkeys(("compaction", "compaction_summary", "context_compaction"), "a compaction"),
    "item_reference": None,
}


def _kind(item: Any) -> str | None:
    """A client sends its whole history on every turn, so to refuse an unknown item would end the conversation."""
    return _KINDS.get(str(item.get("type") or "message"), "any other") if isinstance(item, dict) else None


Item = Annotated[
    Annotated[InputMessage, Tag("a message")]
    | Annotated[InputReasoning, Tag("a thought")]
    | Annotated[InputCall, Tag("a call")]
    | Annotated[InputCustomCall, Tag("a custom call")]
    | Annotated[InputCallOutput, Tag("a result")]
    | Annotated[AgentMessage, Tag("an agent's message")]
    | Annotated[AddedTools, Tag("more tools")]
    | Annotated[ConfigurationUpdate, Tag("an update")]
    | Annotated[Compaction, Tag("a compaction")]
    | Annotated[SkippedItem, Tag("any other")],
    Discriminator(
        _kind,
        custom_error_type="whole_item",
        custom_error_message="Input should be a whole item. Nothing is stored, so set `store` to false and send no "
        "`item_reference`",
    ),
]


def _thought(item: InputReasoning) -> str:
    return Message("assistant", as_content(item.content or item.summary)).text


def pieces(instructions: str | None, items: Iterable[Item]) -> Iterator[Message]:
    if instructions:
        yield said("system", instructions)
    for item in items:
        if isinstance(item, InputMessage):
            yield Message(as_role(item.role), as_content(item.content))
        elif isinstance(item, InputReasoning) and (thought := _thought(item)):
            yield Message("assistant", thought=thought)
        elif isinstance(item, InputCall):
            call = earlier_call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            yield Message("assistant", calls=(call,))
        elif isinstance(item, InputCustomCall):
            call = Call(item.call_id, full_name(item.namespace, item.name), {ARGUMENT: item.input})
            yield Message("assistant", calls=(call,))
        elif isinstance(item, InputCallOutput):
            yield Message("tool", as_content(item.output), call_id=item.call_id)
        elif isinstance(item, AgentMessage):
            yield Message("user", as_content(item.content))
        elif isinstance(item, Compaction):
            yield said("user", _COMPACTED)
