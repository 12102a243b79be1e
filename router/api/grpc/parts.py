"""The texts and images of a message or a prompt."""

from collections.abc import Iterator, Sequence

from lockstep.proto.generate_pb2 import InputChunk
from lockstep.proto.lockstep_pb2 import Part
from lockstep.router.api.common.unreadable import TEXT_ONLY
from lockstep.router.errors import InvalidRequest
from lockstep.router.images.sent import Image
from lockstep.router.limits import MAX_JSON_CONTAINERS


def check_count(parts: int) -> None:
    """As many as fit in a body of JSON."""
    if parts > MAX_JSON_CONTAINERS:
        raise InvalidRequest(f"the request must have at most {MAX_JSON_CONTAINERS} texts and images. Given: {parts}")


def read_parts(parts: Sequence[Part | InputChunk], field: str, reads_images: bool) -> Iterator[str | Image]:
    for index, part in enumerate(parts):
        kind = part.WhichOneof("kind") if isinstance(part, Part) else part.WhichOneof("chunk")
        if kind in (None, "text"):
            yield part.text
        elif not reads_images:
            raise InvalidRequest(f"`{field}[{index}]` is an image; {TEXT_ONLY}")
        else:
            yield Image(getattr(part, str(kind)) if isinstance(part, Part) else part.image.data, f"{field}[{index}]")
