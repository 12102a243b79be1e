"""The blocks of a request's messages, and the conversation that they make."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field

from lockstep.router.api.common.images import ImagePart
from lockstep.router.api.common.sampling import Name
from lockstep.router.api.common.unreadable import BY_MEDIUM, SCREENED, TEXT, Media, UnreadablePart
from lockstep.router.chat.messages import Call, Content, Message, Part, plain, said
from lockstep.router.http.bodies import Body, Items, JsonObject, optional
from lockstep.router.images.sent import Image

# Claude Code opens its system prompt with this line. It changes on every request, so all after it would miss the cache.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextBlock(Body):
    type: Literal["text"] = Field(description="Neighbouring texts are joined by a blank line.")
    text: str = Field(description="The text.")


Texts = Items[Annotated[Annotated[TextBlock, TEXT] | Media, BY_MEDIUM]]


class PlainText(Body):
    type: Literal["text"] = Field(description="No file is read, and no URL fetched.")
    content: str = Field(alias="data", description="The text.")


class BlockSource(Body):
    type: Literal["content"] = Field(description="A document in blocks.")
    content: str | Texts = Field(description="Text and images.")


class DocumentBlock(Body):
    type: Literal["document"] = Field(description="Read as text.")
    source: PlainText | BlockSource = Field(discriminator="type", description="Its content.")
    title: str | None = optional("Put before it.")
    context: str | None = optional("Put before it.")

    @property
    def parts(self) -> Content:
        return _join(filter(None, (self.title, self.context, *_content_of(self.source.content))), "\n")


class SearchResult(Body):
    type: Literal["search_result"] = Field(description="Read as text.")
    title: str | None = optional("Put before it.")
    source: str | None = optional("Put before it.")
    content: Texts = Field(description="What was found.")

    @property
    def parts(self) -> Content:
        return _join(filter(None, (self.title, self.source, *_content_of(self.content))), "\n")


class ToolReference(Body):
    type: Literal["tool_reference"] = Field(description="What a search for tools found.")
    text: str = Field(alias="tool_name", description="Read as text.")


_Text = TextBlock | DocumentBlock | SearchResult | ToolReference
_Said = _Text | ImagePart | UnreadablePart
ResultPart = Annotated[Annotated[_Text, Discriminator("type"), TEXT] | Media, BY_MEDIUM]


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
    content: str | Items[ResultPart] | None = optional("Text and images.")
    is_error: bool | None = optional("The model sees `Error: ` before the text.")


_Block = Annotated[_Text | ThinkingBlock | ToolUseBlock | ToolResultBlock, Discriminator("type"), TEXT]
AnyBlock = Annotated[_Block | Media, BY_MEDIUM]


class Turn(Body):
    role: Literal["user", "assistant", "system"] = Field(description="A late system message stays where it is.")
    content: str | Items[AnyBlock] = Field(description="A text, or blocks.")


Turns = Annotated[Items[Turn], SCREENED]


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
        blocks = sorted(turn.content, key=lambda block: not isinstance(block, ToolResultBlock))
        for is_said, run in groupby(blocks, _is_said):
            if is_said:
                parts = chain.from_iterable(_parts(block) for block in run if isinstance(block, _Said))
                yield Message(turn.role, _join(filter(None, parts), "\n\n"))
            else:
                yield from filter(None, map(_message, run))


def _is_said(block: AnyBlock) -> bool:
    return isinstance(block, _Said) and block.type != "redacted_thinking"


def _message(block: AnyBlock) -> Message | None:
    """Of a thought, a call or a result."""
    if isinstance(block, UnreadablePart):
        return Message("assistant", thought=block.text)
    if isinstance(block, ThinkingBlock) and block.thinking:
        return Message("assistant", thought=block.thinking)
    if isinstance(block, ToolUseBlock):
        return Message("assistant", calls=(Call(block.id, block.name, block.input),))
    if isinstance(block, ToolResultBlock):
        result = Message("tool", _content_of(block.content or ""), call_id=block.tool_use_id)
        return result.framed(before="Error: ") if block.is_error else result
    return None


def _content_of(blocks: str | Iterable[_Said]) -> Content:
    return plain(blocks) if isinstance(blocks, str) else _join(chain.from_iterable(map(_parts, blocks)), "\n\n")


def _parts(block: _Said) -> Iterable[str | Image]:
    if isinstance(block, ImagePart):
        return [block.image]
    return block.parts or [""] if isinstance(block, DocumentBlock | SearchResult) else [block.text]


def _join(parts: Iterable[str | Image], separator: str) -> Content:
    """Only texts are set apart. What goes around an image is the template's to say, as on the other APIs."""
    content: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        some: list[Any] = list(run)
        content += plain(separator.join(some)) if is_text else some
    return tuple(content)
