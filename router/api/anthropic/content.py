"""The blocks of a request's messages, and the conversation that they make."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Discriminator, Field

from lockstep.router.api.common.sampling import Name
from lockstep.router.api.common.unreadable import BY_READABILITY, NO_NEW_MEDIA, READABLE, Unreadable, UnreadablePart
from lockstep.router.chat.messages import Call, Message, plain, said
from lockstep.router.http.bodies import Body, Items, JsonObject, optional

# Claude Code opens its system prompt with this line. It changes on every request, so all after it would miss the cache.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextBlock(Body):
    type: Literal["text"] = Field(description="Neighbouring texts are joined by a blank line.")
    text: str = Field(description="The text.")


Texts = Items[Annotated[Annotated[TextBlock, READABLE] | Unreadable, BY_READABILITY]]


class PlainText(Body):
    type: Literal["text"] = Field(description="No file is read, and no URL fetched.")
    text: str = Field(alias="data", description="The text.")


class BlockSource(Body):
    type: Literal["content"] = Field(description="A document in blocks.")
    content: str | Texts = Field(description="Read as text.")

    @property
    def text(self) -> str:
        return _text_of(self.content)


class DocumentBlock(Body):
    type: Literal["document"] = Field(description="Read as text.")
    source: PlainText | BlockSource = Field(discriminator="type", description="Its content.")
    title: str | None = optional("Put before it.")
    context: str | None = optional("Put before it.")

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.text)))


class SearchResult(Body):
    type: Literal["search_result"] = Field(description="Read as text.")
    title: str | None = optional("Put before it.")
    source: str | None = optional("Put before it.")
    content: Texts = Field(description="What was found.")

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.source, _text_of(self.content))))


class ToolReference(Body):
    type: Literal["tool_reference"] = Field(description="What a search for tools found.")
    text: str = Field(alias="tool_name", description="Read as text.")


_Text = TextBlock | DocumentBlock | SearchResult | ToolReference
ResultPart = Annotated[Annotated[_Text, Discriminator("type"), READABLE] | Unreadable, BY_READABILITY]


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


_Block = Annotated[_Text | ThinkingBlock | ToolUseBlock | ToolResultBlock, Discriminator("type"), READABLE]
AnyBlock = Annotated[_Block | Unreadable, BY_READABILITY]


class Turn(Body):
    role: Literal["user", "assistant", "system"] = Field(description="A late system message stays where it is.")
    content: str | Items[AnyBlock] = Field(description="A text, or blocks.")


Turns = Annotated[Items[Turn], NO_NEW_MEDIA]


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
            if isinstance(block, UnreadablePart) and block.type == "redacted_thinking":
                yield Message("assistant", thought=block.text)
            elif isinstance(block, _Text | UnreadablePart):
                yield said(turn.role, block.text)
            elif isinstance(block, ThinkingBlock) and block.thinking:
                yield Message("assistant", thought=block.thinking)
            elif isinstance(block, ToolUseBlock):
                yield Message("assistant", calls=(Call(block.id, block.name, block.input),))
            elif isinstance(block, ToolResultBlock):
                text = _text_of(block.content or "")
                yield Message("tool", plain(f"Error: {text}" if block.is_error else text), call_id=block.tool_use_id)


def _text_of(parts: str | Iterable[_Text | UnreadablePart]) -> str:
    return parts if isinstance(parts, str) else "\n\n".join(part.text for part in parts)
