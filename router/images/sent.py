"""An image as a client sent it. An API only wraps it: nothing is decoded or fetched before admission."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    source: bytes | str = field(repr=False)  # a file's bytes, or a URL, which may be a data URL
    name: str  # of the client's field, for errors, such as "messages[0].content[1]"
    base64: bool = False  # the string is no URL, but the file in base64
    low_detail: bool = False  # OpenAI's `detail`

    @property
    def remote_url(self) -> str | None:
        """Unless the image itself is at hand."""
        source = self.source
        return None if isinstance(source, bytes) or self.base64 or source[:5].lower() == "data:" else source


Placed = tuple[tuple[int, Image], ...]  # each with its offset in a prompt's text, in order


def place(parts: Iterable[str | Image]) -> tuple[str, Placed]:
    """The `prompt` and the `images` of a raw request."""
    texts, images, offset = [], [], 0
    for part in parts:
        if isinstance(part, Image):
            images.append((offset, part))
        else:
            texts.append(part)
            offset += len(part)
    return "".join(texts), tuple(images)
