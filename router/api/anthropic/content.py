"""The blocks of a request's messages, and the conversation that they make."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Discriminator, Field

from lockstep.router.api.common.content import NO_MEDIA
from lockstep.router.api.common.sampling import Name
from lockstep.router.chat.messages import Call, Message, plain, said
from lockstep.router.http.bodies import Body, Items, JsonObject, optional

# Claude Code opens its system prompt with this line. It changes on every request, so all after it would miss the cache.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextBlock(Body):
    type: Literal["text"] = Field(description="Neighbouring texts are joined by a blank line.")
    text: str = Field(description="The text.")


class PlainText(Body):
    type: Literal["text"] = Field(description="The only kind: no file is read, and no URL fetched.")
    data: str = Field(description="The text.")


class DocumentBlock(Body):
    type: Literal["document"] = Field(description="Read as text.")
    source: PlainText = Field(description="Its content.")
    title: str | None = optional("Put before it.")
    context: str | None = optional("Put before it.")

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class ToolReference(Body):
    type: Literal["tool_reference"] = Field(description="What a search for tools found.")
    text: str = Field(alias="tool_name", description="Read as text.")


ResultPart = Annotated[TextBlock | DocumentBlock | ToolReference, Discriminator("type"), NO_MEDIA]


class ThinkingBlock(Body):
    type: Literal["thinking"] = Field(description="An earlier thought. Its `signature` is not checked.")
    thinking: str = Field(description="Its text.")


class ToolUseBlock(Body):
    type: Literal["tool_use"] = Field(description="A call that the assistant made.")
    id: str = Field(description="Its result names this.")
    name: Name = Field(description="Of the tool.")
    input: JsonObject = Field(description="Its arguments.")


class ToolResultBlock(Body):
    type: Literal["tool_result"] = Field(description="The result of a call.")
    tool_use_id: str = Field(description="Of that call.")
    content: str | Items[ResultPart] | None = optional("Text.")
    is_error: bool | None = optional("The model sees `Error: ` before the text.")


class SkippedBlock(Body):
    type: Literal["redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result"] = Field(
        description="Only the server that wrote it can read it, so it is left out of the prompt."
    )


AnyBlock = Annotated[
    TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | SkippedBlock,
    Discriminator("type"),
    NO_MEDIA,
]


class Turn(Body):
    role: Literal["user", "assistant", "system"] = Field(description="A late system message stays where it is.")
    content: str | Items[AnyBlock] = Field(description="A text, or blocks.")


def pieces(system: str | list[TextBlock] | None, turns: Iterable[Turn]) -> Iterator[Message]:
    opening = [system] if isinstance(system, str) else [block.text for block in system or ()]
    if opening and opening[0].startswith(_BILLING_HEADER):
        opening[0] = opening[0].partition("\n")[2].lstrip("\n")
    yield from (said("system", text) for text in opening if text)
    for turn in turns:
        if isinstance(turn.content, str):
            yield said(turn.role, turn.content)
            continue
        # Templates want each result right after its call, whatever text the client put between them.
        for block in sorted(turn.content, key=lambda block: not isinstance(block, ToolResultBlock)):
            if isinstance(block, TextBlock | DocumentBlock):
                yield said(turn.role, block.text)
            elif isinstance(block, ThinkingBlock) and block.thinking:
                yield Message("assistant", thought=block.thinking)
            elif isinstance(block, ToolUseBlock):
                yield Message("assistant", calls=(Call(block.id, block.name, block.input),))
            elif isinstance(block, ToolResultBlock):
                parts = block.content or ""
                text = parts if isinstance(parts, str) else "\n\n".join(part.text for part in parts)
                yield Message("tool", plain(f"Error: {text}" if block.is_error else text), call_id=block.tool_use_id)
