"""Parts of a message that a text model cannot read: media, and the kinds that only another server knows.

A client sends its whole history on every turn, so refusing one such part would end the conversation for good. The model
is told that it was left out. Only a user's newest message is refused, since its answer would ignore what was asked.
"""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo

from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import Body

# Those of every API, so that a text with another API's name is an error, and is not left out.
_TEXT_KINDS = {"text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text", "thinking"}
_TEXT_KINDS |= {"document", "search_result", "tool_use", "tool_result", "tool_reference"}
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "an image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "an audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "a file"),
}


class UnreadablePart(Body):
    type: str = Field(
        description="An image, audio, a file or an unknown kind. The model is told that it was left out, and no URL is "
        "fetched. Refused in the user's newest message."
    )

    @property
    def text(self) -> str:
        return f"[Left out: {_described(self.type)}, which this model cannot read.]"


def _described(kind: str) -> str:
    return _MEDIA.get(kind) or f"a part of type `{kind[:60]}`"


def _is_unreadable(part: Any) -> bool:
    """A malformed part is not, so that its error names what it lacks."""
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return False
    if kind == "document" and isinstance(source := part.get("source"), dict):
        return source.get("type") not in ("text", "content")
    return kind not in _TEXT_KINDS


def _refuse_new_media(messages: Any, info: ValidationInfo) -> Any:
    """Reads the client's JSON, in which every API's messages have a `role` and a `content`."""
    for index in reversed(range(len(messages) if isinstance(messages, list) else 0)):
        message = messages[index] if isinstance(messages[index], dict) else {}
        role, parts = message.get("role"), message.get("content")
        is_prefill = role == "assistant" and index == len(messages) - 1
        if role in ("system", "developer") or is_prefill:
            continue
        if role != "user" or not isinstance(parts, list):
            break
        if any(isinstance(part, dict) and part.get("type") == "tool_result" for part in parts):
            break  # an agent puts a file that a tool has read beside the result
        for number, part in enumerate(parts):
            if _is_unreadable(part):
                raise InvalidRequest(
                    f"`{info.field_name}[{index}].content[{number}]` is {_described(part['type'])}; send only text, "
                    "since images, audio and files are not served yet"
                )
        break
    return messages


# A part is `Annotated[Annotated[TextKinds, READABLE] | Unreadable, BY_READABILITY]`.
READABLE = Tag("a readable part")
Unreadable = Annotated[UnreadablePart, Tag("an unreadable part")]
BY_READABILITY = Discriminator(lambda part: "an unreadable part" if _is_unreadable(part) else "a readable part")
NO_NEW_MEDIA = BeforeValidator(_refuse_new_media)  # annotates the list of messages
