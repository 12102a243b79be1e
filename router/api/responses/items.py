"""The items of a request's `input`, and what each adds to the conversation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from lockstep.router.api.common.history import History, earlier_call
from lockstep.router.api.common.sampling import Name
from lockstep.router.http.bodies import Body, Items, JsonObject, optional

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
# Another server ran these. What it made of them is in the message that follows.
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools", "mcp_call")


class InputPart(Body):
    type: str = Field(description="`input_text`, `output_text` or `refusal`: images and files are refused.")
    text: str | None = optional("Of any part but a refusal.")
    refusal: str | None = optional("Read as text.")

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.type not in _TEXT_PARTS:
            raise ValueError("only text parts are supported; images, audio and files are not served yet")
        if self.text is None and self.refusal is None:
            raise ValueError("a part needs `text`")
        return self


class InputMessage(Body):
    type: Literal["message"] | None = optional("May be left out.")
    role: Literal["system", "developer", "user", "assistant"] = Field(description="`developer` is read as `system`.")
    content: str | Items[InputPart] = Field(description="Text.")
    status: str | None = optional("A final assistant message is continued if it is `incomplete` or `in_progress`.")


class InputReasoning(Body):
    type: Literal["reasoning"] = Field(description="The thought before the assistant's next item.")
    content: Items[InputPart] | None = optional("Its text.")
    summary: Items[InputPart] | None = optional("Stands in for a missing `content`.")


class InputCall(Body):
    type: Literal["function_call"] = Field(description="A call that the assistant made.")
    call_id: str | None = optional("Its output names this.")
    name: Name = Field(description="Of the tool.")
    namespace: Name | None = optional("Of the tool, if it is in one.")
    arguments: str | JsonObject | None = optional("JSON.")


class InputCallOutput(Body):
    type: Literal["function_call_output"] = Field(description="The result of a call.")
    call_id: str = Field(description="Of that call.")
    output: str | Items[InputPart] = Field(description="Text.")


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


def add_item(history: History, item: Item) -> None:
    if isinstance(item, InputMessage):
        history.say("system" if item.role == "developer" else item.role, _text(item.content))
    elif isinstance(item, InputReasoning):
        history.think(_text(item.content or item.summary or ""))
    elif isinstance(item, InputCall):
        history.call(earlier_call(item.call_id, tool_prefix(item.namespace) + item.name, item.arguments))
    elif isinstance(item, InputCallOutput):
        history.answer(item.call_id, _text(item.output))


def _text(content: str | list[InputPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text or part.refusal or "" for part in content)
