"""Turns the images that clients send into units: from the cache, or else in a helper process."""

import asyncio
import hashlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lockstep.proto.settings import IMAGE_CACHE_BYTES, ImageSettings
from lockstep.proto.source.images.processor import ImageProcessor, Layout, Size
from lockstep.router.errors import InvalidRequest
from lockstep.router.images.fetcher import Fetcher
from lockstep.router.images.prepared import Prepared, PreparedCache
from lockstep.router.images.sent import Image
from lockstep.router.limits import IMAGE_SECONDS, IMAGE_SECONDS_PER_PIXEL
from lockstep.router.scheduling.units import Unit
from lockstep.router.text.sandbox import OutOfMemory, Refused, Sandbox

_HASHED_AT_ONCE = 1 << 18


class Preparer:
    def __init__(self, processor: ImageProcessor, settings: ImageSettings, max_file_bytes: int, caches: bool) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings.hosts, max_file_bytes)
        self._cache = PreparedCache(IMAGE_CACHE_BYTES if caches else 0)
        memory_bytes = settings.helper_bytes(max_file_bytes, processor.max_units * processor.max_unit_bytes)
        self._helpers = [_Helper(processor, settings.max_pixels, memory_bytes) for _ in range(settings.helpers)]
        self._free: queue.LifoQueue[_Helper] = queue.LifoQueue()  # so that a helper starts only when it is needed
        for helper in self._helpers:
            self._free.put(helper)
        self._turns = asyncio.Semaphore(settings.helpers)
        # Threads do the talking, so a cancelled call never leaves half a message in a socket.
        self._threads = ThreadPoolExecutor(settings.helpers, "images")

    def close(self) -> None:
        for helper in self._helpers:
            helper.sandbox.close()
        self._threads.shutdown(cancel_futures=True)

    def check(self, images: Sequence[Image]) -> None:
        """All that can be refused before anything is fetched or decoded."""
        if len(images) > (most := self._settings.max_images):
            raise InvalidRequest(
                f"the request has {len(images)} images, and `{images[most].name}` is the first over the limit of "
                f"{most}; send fewer, or raise the server's --max-images"
            )
        for image in images:
            if (url := image.remote_url) is not None:
                self._fetcher.allowed(url, image.name)

    async def prepare(self, image: Image, scope: str, reserve: Callable[[int], None]) -> Prepared:
        """Its pixels stay reserved. A hit shows in the time, so the cache is shared only within a `scope`."""
        source, fetched_bytes = image.source, 0
        if (url := image.remote_url) is not None:
            source = await self._fetcher.fetch(self._fetcher.allowed(url, image.name), image.name, reserve)
            fetched_bytes = len(source)
        key = await asyncio.to_thread(_key, source, f"{scope} {image.low_detail} {type(source).__name__} ")
        if not (prepared := self._cache.get(key)):
            async with self._turns:
                if not (prepared := self._cache.get(key)):  # the call before may have brought the same
                    prepared = await asyncio.wrap_future(self._threads.submit(self._decode, source, image))
                    self._cache.put(key, prepared)
        reserve(prepared.held_bytes - fetched_bytes)
        return prepared

    def _decode(self, source: bytes | str, image: Image) -> Prepared:
        helper = self._free.get()
        try:
            return helper.prepare(source, image.low_detail)
        except OutOfMemory:
            most = helper.sandbox.memory_bytes >> 20
            raise InvalidRequest(f"`{image.name}` takes more than {most} MiB to read; scale it down") from None
        except Refused as refusal:
            raise InvalidRequest(f"`{image.name}` cannot be read: {refusal}") from None
        finally:
            self._free.put(helper)


class _Helper:
    """The router's side of one `Decoder`."""

    def __init__(self, processor: ImageProcessor, max_pixels: int, memory_bytes: int) -> None:
        seconds = IMAGE_SECONDS + IMAGE_SECONDS_PER_PIXEL * max_pixels
        self.sandbox = Sandbox("image", "lockstep.router.images.decoder:Decoder", seconds, memory_bytes, self)
        self._processor = processor
        self._arguments = (max_pixels, processor.pixels.resample, processor.settings)
        self._lay_out = processor.layout
        self._layout = Layout((), ())

    def prepare(self, source: bytes | str, low_detail: bool) -> Prepared:
        self._lay_out = self._processor.low_detail_layout if low_detail else self._processor.layout
        made = self.sandbox.call("prepare", source, *self._arguments)
        units = (
            Unit(pixels=pixels, height=cut.size.height, width=cut.size.width, rows=cut.rows, digest=digest)
            for cut, (pixels, digest) in zip(self._layout.units, made, strict=True)
        )
        return Prepared(self._layout, tuple(units))

    def geometry(self, width: int, height: int) -> object:
        """The decoder asks, once it knows the size. It gets Pillow's order of sides, or why the family refuses."""
        try:
            self._layout = layout = self._lay_out(Size(height, width))
        except ValueError as refusal:
            return str(refusal)
        cuts = [(len(layout.resizes) - cut.early, cut.box, cut.size[::-1]) for cut in layout.units]
        return [size[::-1] for size in layout.resizes], cuts


def _key(source: bytes | str, prefix: str) -> bytes:
    """Of the file as it was sent, so that a hit decodes not even its base64."""
    digest = hashlib.sha256(prefix.encode())
    for start in range(0, len(source), _HASHED_AT_ONCE):
        piece = source[start : start + _HASHED_AT_ONCE]
        digest.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    return digest.digest()
