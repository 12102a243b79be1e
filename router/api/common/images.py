"""The ways in which clients send images: as parts of a message, and as TGI's Markdown in a raw prompt."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, ValidatorFunctionWrapHandler, model_validator

from lockstep.proto.settings import ImageSettings
from lockstep.router.http.bodies import Body, optional
from lockstep.router.images.sent import Image, place
from lockstep.router.requests.memory_budget import Hold
from lockstep.router.requests.request import Request

IMAGE_KINDS = ("image", "image_url", "input_image", "computer_screenshot")

# It matches with no closing bracket too, so that each character is read once.
_MARKDOWN = re.compile(r"!\[\]\(((?:data:|https?://)[^)]*)(\))?")

Url = Annotated[str, Field(description="A data URL, or an address on a host that the launch lists.")]
Detail = Annotated[Literal["auto", "low", "high", "original"] | None, Field(description="`low` takes fewer tokens.")]


class FoundImage(dict[str, Any]):
    """A part of the client's JSON that the model will read, and its path there."""

    name: str


def find_images(items: Any, path: str) -> None:
    """Marks the image parts in these messages, at any depth. One that only names a stored file stays unreadable."""
    if isinstance(items, list):
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                continue
            if item.get("type") in IMAGE_KINDS and not names_a_file(item):
                items[index] = found = FoundImage(item)
                found.name = f"{path}[{index}]"
            else:
                find_images(item, f"{path}[{index}]")
    elif isinstance(items, dict):
        for key in ("content", "output", "source"):
            if isinstance(inner := items.get(key), list | dict):
                find_images(inner, f"{path}.{key}")


def names_a_file(part: dict[str, Any]) -> bool:
    match part:
        case {"source": {"type": "file"}}:
            return True
    return bool(part.get("file_id")) and not part.get("image_url")


class _Part(Body):
    _name: str

    @model_validator(mode="wrap")
    @classmethod
    def _keep_name(cls, data: FoundImage, validate: ValidatorFunctionWrapHandler) -> Self:
        part: Self = validate(data)
        part._name = data.name
        return part


class ImageUrl(Body):
    url: Url
    detail: Detail = None


class ImageUrlPart(_Part):
    type: Literal["image_url", "input_image", "computer_screenshot"] = Field(description="OpenAI's image parts.")
    image_url: Url | ImageUrl = Field(description="The image.")
    detail: Detail = None

    @property
    def image(self) -> Image:
        given = self.image_url
        url, detail = (given, None) if isinstance(given, str) else (given.url, given.detail)
        return Image(url, self._name, low_detail=(detail or self.detail) == "low")


class Base64Source(Body):
    type: Literal["base64"] = Field(description="The bytes tell the format, whatever `media_type` says.")
    data: str = Field(description="A PNG, JPEG, WebP or GIF file.")


class UrlSource(Body):
    type: Literal["url"] = Field(description="By its URL.")
    url: Url


class Transformations(Body):
    oversized_image: Literal["downsize"] | None = optional("An image is always scaled to the model's sizes.")


class ImageBlock(_Part):
    type: Literal["image"] = Field(description="Anthropic's image block.")
    source: Base64Source | UrlSource = Field(discriminator="type", description="The image.")
    transformations: Transformations | None = optional("Only the default is accepted.")

    @property
    def image(self) -> Image:
        if isinstance(self.source, UrlSource):
            return Image(self.source.url, self._name)
        return Image(self.source.data, self._name, base64=True)


ImagePart = ImageUrlPart | ImageBlock
AnyImage = Annotated[ImagePart, Discriminator("type")]


def read_markdown(request: Request, field: str, limits: ImageSettings | None, hold: Hold) -> Request:
    """Takes each `![](URL)` out of a raw prompt. With no `limits` the model reads only text, and it stays text."""
    if not limits or not isinstance(text := request.prompt, str):
        return request

    def parts() -> Iterator[str | Image]:
        start = 0
        # One too many is enough to be refused.
        for index, found in zip(range(limits.max_images + 1), _MARKDOWN.finditer(text), strict=False):
            if found[2]:
                hold.reserve(found.end() - start)
                yield text[start : found.start()]
                yield Image(found[1], f"{field}.images[{index}]")
                start = found.end()
        yield text[start:]

    prompt, images = place(parts())
    return replace(request, prompt=prompt, images=images)
