"""Hands a conversation's images to the chat template, and finds where it wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from lockstep.router.chat.messages import Message
from lockstep.router.chat.probes import Prober
from lockstep.router.errors import TemplateError
from lockstep.router.images.expansion import Expander
from lockstep.router.images.sent import Placed
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.control import Prompt


@dataclass(frozen=True)
class ImageParts:
    """Where the template takes no image part, as many do not in a tool's result, we write the image into the text."""

    expander: Expander
    roles: dict[bool, set[str]]  # whose image parts the template renders, by whether tools are offered

    @classmethod
    async def probe(cls, templates: ChatTemplates, expander: Expander) -> Self:
        return cls(
            expander, {each: await Prober(templates, each).shows_images(expander.marker) for each in (False, True)}
        )

    def fill(
        self, entries: list[dict[str, Any]], messages: Sequence[Message], with_tools: bool, continued: bool
    ) -> None:
        """Adds the images to the template's entries. One that the reply continues has to be a text."""
        for entry, message in zip(entries, messages, strict=True):
            if not message.images:
                continue
            if message.role in self.roles[with_tools] and not (continued and entry is entries[-1]):
                entry["content"] = _parts(message)
            else:
                entry["content"] = "".join(
                    part if isinstance(part, str) else self.expander.written for part in message.content
                )

    def place(self, prompt: Prompt, messages: Sequence[Message]) -> Placed:
        images = [image for message in messages for image in message.images]
        spans = zip(prompt.starts, prompt.stops, strict=True)
        offsets = [start for start, stop in spans if prompt[start:stop] == self.expander.marker]
        if len(offsets) != len(images):
            raise TemplateError(
                f"the template writes {len(offsets)} images for the conversation's {len(images)}; "
                "move them to the user's messages"
            )
        return tuple(zip(offsets, images, strict=True))


def _parts(message: Message) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for is_text, run in groupby(message.content, key=lambda part: isinstance(part, str)):
        if is_text:  # some templates trim each part, which would lose what we put between two texts
            parts.append({"type": "text", "text": "".join(map(str, run))})
        else:
            parts += [{"type": "image"} for _ in run]
    return parts
