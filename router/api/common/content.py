"""What the chat APIs' messages and tools are made of, and how that becomes a conversation's."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from lockstep.router.api.common.images import ImagePart
from lockstep.router.api.common.sampling import Name
from lockstep.router.api.common.unreadable import UnreadablePart
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.messages import Call, Content, Message, join_roles, joined, plain
from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.http.bodies import Body, JsonObject, optional, parse_json


class TextOrRefusal(Body):
    text: str | None = optional("Of any part but a refusal.")
    refusal: str | None = optional("Read as text.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.text is None and self.refusal is None:
            raise ValueError("a part needs `text`, or `refusal` if it is one")
        return self


class Function(Body):
    name: Name = Field(description="Unique among the tools.")
    description: str | None = optional("Tells the model what the tool is for.")
    parameters: JsonObject | None = optional("A JSON schema.", validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = optional("Refuse a schema with keywords that cannot be enforced.")

    def offered(self, prefix: str = "") -> OfferedTool:
        return OfferedTool(
            name=prefix + self.name, description=self.description, parameters=self.parameters, strict=bool(self.strict)
        )


def as_content(sent: str | Sequence[TextOrRefusal | ImagePart | UnreadablePart] | None) -> Content:
    if sent is None or isinstance(sent, str):
        return plain(sent)
    return joined(map(_content, sent), "")


def _content(part: TextOrRefusal | ImagePart | UnreadablePart) -> Content:
    if isinstance(part, TextOrRefusal):
        return plain(part.text or part.refusal)
    return plain(part.text) if isinstance(part, UnreadablePart) else (part.image,)


def as_role(sent: str) -> str:
    return "system" if sent == "developer" else sent


def earlier_call(id: str | int | None, name: str, arguments: str | JsonObject | None) -> Call:
    if arguments and isinstance(arguments, str):
        # A call that was cut short is no JSON, and stays the text that it is.
        with suppress(RequestError):
            arguments = parse_json(arguments.encode())
    return Call(None if id is None else str(id), name, {} if arguments in (None, "") else arguments)


def whole_turns(pieces: Iterable[Message]) -> list[Message]:
    """For the APIs that send a turn's thought, texts and calls one by one. Many templates want roles to alternate."""
    messages = list(join_roles(pieces, pieces=True))
    if not messages:
        raise InvalidRequest("the conversation has no message that the model can read")
    return messages
