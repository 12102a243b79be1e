"""The items of a request's `input`, and what each adds to the conversation."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from lockstep.router.api.common.content import NO_MEDIA, TextOrRefusal, as_content, as_role, earlier_call
from lockstep.router.api.common.sampling import Name
from lockstep.router.chat.messages import Message, said
from lockstep.router.http.bodies import Body, Items, JsonObject, optional

# Another server ran these. What it made of them is in the message that follows.
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools", "mcp_call")


class InputPart(TextOrRefusal):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"] = Field(
        description="Images and files are refused."
    )


Parts = Items[Annotated[InputPart, NO_MEDIA]]


class InputMessage(Body):
    type: Literal["message"] | None = optional("May be left out.")
    role: Literal["system", "developer", "user", "assistant"] = Field(description="`developer` is read as `system`.")
    content: str | Parts = Field(description="Text.")
    status: str | None = optional("A final assistant message is continued if it is `incomplete` or `in_progress`.")


class InputReasoning(Body):
    type: Literal["reasoning"] = Field(description="The thought before the assistant's next item.")
    content: Parts | None = optional("Its text.")
    summary: Parts | None = optional("Stands in for a missing `content`.")


class InputCall(Body):
    type: Literal["function_call"] = Field(description="A call that the assistant made.")
    call_id: str | None = optional("Its output names this.")
    name: Name = Field(description="Of the tool.")
    namespace: Name | None = optional("Of the tool, if it is in one.")
    arguments: str | JsonObject | None = optional("JSON.")


class InputCallOutput(Body):
    type: Literal["function_call_output"] = Field(description="The result of a call.")
    call_id: str = Field(description="Of that call.")
    output: str | Parts = Field(description="Text.")


class HostedCall(Body):
    type: Literal[_HOSTED_CALLS] = Field(description="Left out of the prompt.")  # type: ignore[valid-type]


def _kind(item: Any) -> str | None:
    kind = item.get("type") or "message" if isinstance(item, dict) else None
    return "hosted call" if kind in _HOSTED_CALLS else f"a {kind}"


Item = Annotated[
    Annotated[InputMessage, Tag("a message")]
    | Annotated[InputReasoning, Tag("a reasoning")]
    | Annotated[InputCall, Tag("a function_call")]
    | Annotated[InputCallOutput, Tag("a function_call_output")]
    | Annotated[HostedCall, Tag("hosted call")],
    Discriminator(
        _kind,
        custom_error_type="item_type",
        custom_error_message="`type` must be `message`, `reasoning`, `function_call` or `function_call_output`. "
        "Nothing is stored, so send whole items and no `item_reference`",
    ),
]


def tool_prefix(namespace: str | None) -> str:
    """Templates know no namespaces, so the model sees one as part of its tools' names."""
    return f"{namespace}." if namespace else ""


def pieces(instructions: str | None, items: Iterable[Item]) -> Iterator[Message]:
    if instructions:
        yield said("system", instructions)
    for item in items:
        if isinstance(item, InputMessage):
            yield Message(as_role(item.role), as_content(item.content))
        elif isinstance(item, InputReasoning) and (thought := as_content(item.content or item.summary)):
            yield Message("assistant", thought="".join(thought))
        elif isinstance(item, InputCall):
            call = earlier_call(item.call_id, tool_prefix(item.namespace) + item.name, item.arguments)
            yield Message("assistant", calls=(call,))
        elif isinstance(item, InputCallOutput):
            yield Message("tool", as_content(item.output), call_id=item.call_id)
