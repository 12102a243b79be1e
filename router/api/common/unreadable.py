"""Parts of a message that the model cannot read: media, and the kinds that only another server knows.

A client sends its whole history on every turn, so refusing one such part would end the conversation for good. The model
is told that it was left out. Only a user's newest message is refused, since its answer would ignore what was asked.
"""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo

from lockstep.router.api.common.images import IMAGE_KINDS, AnyImage, FoundImage, find_images, names_a_file
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import READS_IMAGES, Body

# Those of every API, so that a text with another API's name is an error, and is not left out.
_TEXT_KINDS = {"text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text", "thinking"}
_TEXT_KINDS |= {"document", "search_result", "tool_use", "tool_result", "tool_reference"}
_MEDIA = {
    **dict.fromkeys(IMAGE_KINDS, "an image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "an audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "a file"),
}
TEXT_ONLY = "send only text, since this model, as it was launched, reads no images, audio, video or files"


class UnreadablePart(Body):
    type: str = Field(
        description="Audio, video, a file, an unknown kind, or an image for a model that reads none. The model is told "
        "that it was left out, and no URL is fetched. Refused in the user's newest message."
    )

    @property
    def text(self) -> str:
        return f"[Left out: {_described(self.type)}, which this model cannot read.]"


def _described(kind: str) -> str:
    return _MEDIA.get(kind) or f"a part of type `{kind[:60]}`"


def _is_unreadable(part: Any) -> bool:
    """A malformed part is not, so that its error names what it lacks."""
    if isinstance(part, FoundImage) or not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return False
    if kind == "document" and isinstance(source := part.get("source"), dict):
        return source.get("type") not in ("text", "content")
    return kind not in _TEXT_KINDS


def _screen_media(messages: Any, info: ValidationInfo) -> Any:
    """Reads the client's JSON, in which every API's messages have a `role` and a `content`."""
    if reads_images := info.context == READS_IMAGES:
        find_images(messages, str(info.field_name))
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
                name = f"{info.field_name}[{index}].content[{number}]"
                raise InvalidRequest(f"`{name}` is {_described(part['type'])}; {_remedy(part, reads_images)}")
        break
    return messages


def _remedy(part: dict[str, Any], reads_images: bool) -> str:
    if not reads_images:
        return TEXT_ONLY
    if part["type"] in IMAGE_KINDS and names_a_file(part):
        return "no file is stored here, so send the image itself in place of its id"
    return "send only text and images, since audio, video and files are not served"


def _branch(part: Any) -> str:
    if isinstance(part, FoundImage):
        return "an image"
    return "an unreadable part" if _is_unreadable(part) else "a text part"


# A part is `Annotated[Annotated[TextKinds, TEXT] | Media, BY_MEDIUM]`.
TEXT = Tag("a text part")
Media = Annotated[AnyImage, Tag("an image")] | Annotated[UnreadablePart, Tag("an unreadable part")]
BY_MEDIUM = Discriminator(_branch)
SCREENED = BeforeValidator(_screen_media)  # annotates the list of messages
