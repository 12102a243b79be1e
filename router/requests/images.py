"""The images of a request: prepared within its limits and its share of the memory budget, and put into its prompt."""

import hashlib
from dataclasses import replace
from importlib.metadata import version

from lockstep.proto.identity import Identity
from lockstep.proto.settings import RouterSettings
from lockstep.proto.source.images import read_image_processor
from lockstep.proto.source.images.processor import ImageProcessor
from lockstep.router.errors import ContextLengthExceeded
from lockstep.router.images.expansion import Expander
from lockstep.router.images.prepared import Prepared
from lockstep.router.images.preparer import Preparer
from lockstep.router.requests.request import Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.loading import ModelText


class Images:
    def __init__(self, processor: ImageProcessor, settings: RouterSettings, text: ModelText) -> None:
        assert settings.images
        self.processor, self.limits = processor, settings.images
        self.expander = Expander(processor, text.tokenizer, text.templates.control)
        self._preparer = Preparer(processor, settings.images, settings.payload_limit, settings.prefix_caching)

    @classmethod
    def of(cls, settings: RouterSettings, text: ModelText) -> "Images | None":
        processor = read_image_processor(settings.model) if settings.images else None
        return cls(processor, settings, text) if processor else None

    @staticmethod
    def identity(text: Identity) -> Identity:
        """Another version of Pillow may decode or resize to other pixels."""
        return replace(text, libraries=f"{text.libraries}, pillow {version('pillow')}")

    def close(self) -> None:
        self._preparer.close()

    async def prepare(self, ticket: Ticket, request: Request, most_tokens: int) -> list[tuple[int, Prepared | None]]:
        """Each with its offset. Those that truncation is sure to drop are None, and are not even decoded."""
        self._preparer.check([image for _, image in request.images])
        scope = ticket.caller.cache_scope(request.cache_salt)
        order = -1 if request.truncate and not request.truncate_end else 1
        placed: list[tuple[int, Prepared | None]] = []
        rows = 0
        for offset, image in request.images[::order]:
            prepared = None
            if not request.truncate or rows <= request.truncate:
                prepared = await self._preparer.prepare(image, scope, ticket.hold.reserve)
                rows += prepared.rows
                if image.remote_url is not None:
                    pixels = hashlib.sha256(b"".join(unit.digest for unit in prepared.units))
                    ticket.fetched[image.name] = f"sha256:{pixels.hexdigest()}"
            if rows > most_tokens and not request.truncate:
                raise ContextLengthExceeded(
                    f"`inputs` must have less than {most_tokens} tokens, and its images take {rows} up to "
                    f"`{image.name}`; send fewer or smaller images"
                )
            placed.append((offset, prepared))
        return placed[::order]
