"""From an image's file to its units' pixels, as transformers' Pillow processors make them. This runs in a helper."""

import binascii
import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import unquote_to_bytes

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from lockstep.proto.settings import IMAGE_BYTES_PER_PIXEL
from lockstep.router.text.sandbox_worker import Worker

Size = tuple[int, int]  # width and height, as Pillow has them
Box = tuple[int, int, int, int]
# A `Layout`'s resizes, and its units, each with the number of resizes that come before it.
Geometry = tuple[Sequence[Size], Sequence[tuple[int, Box | None, Size]]]

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_STRIP_PIXELS = 1 << 18
_WEBP_BYTES_PER_PIXEL = 20  # the library keeps two canvases and a frame, and Pillow makes two copies
# By EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Decoder:
    """At most two copies of a whole image exist at a time. Errors are worded for the client."""

    def __init__(self, worker: Worker) -> None:
        self._ask = worker.ask
        Image.MAX_IMAGE_PIXELS = None  # the limit is a flag's
        PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # editors leave megabytes of their history in a file

    def prepare(self, source: bytes | str, max_pixels: int, resample: int, settings: str) -> list[tuple[bytes, bytes]]:
        """Each unit's pixels and digest. A string is a data URL or bare base64."""
        file = source if isinstance(source, bytes) else _file_in(source)
        with _reading():
            image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        _check_size(image, max_pixels)
        with _reading():
            image.load()  # an animation's first frame
        orientation = _orientation(image)
        image = _as_rgb(image)
        if orientation in _TURNS:
            image = image.transpose(_TURNS[orientation])
        geometry: Geometry | str = self._ask("geometry", *image.size)
        if isinstance(geometry, str):
            raise ValueError(geometry)
        resizes, cuts = geometry
        units = {}
        for stage, whole in enumerate([image.size, *resizes]):
            image = _resized(image, whole, resample)
            for index, (after, box, each) in enumerate(cuts):
                if after == stage:
                    pixels = _resized(image.crop(box) if box else image, each, resample).tobytes()
                    digest = hashlib.sha256(f"{settings}{each}".encode())
                    digest.update(pixels)
                    units[index] = pixels, digest.digest()
        return [units[index] for index in range(len(cuts))]


def _file_in(text: str) -> bytes:
    """The media type is not read: it is often wrong, and the file tells."""
    start = text.find(",") + 1 if text[:5].lower() == "data:" else 0
    data = text[start:].encode(errors="replace")
    if b"%" in data:
        data = unquote_to_bytes(data)
    if start and "base64" not in text[:start].lower():
        return data
    data = data.translate(_URL_SAFE)
    data += b"=="  # some encoders leave the padding out
    try:
        return binascii.a2b_base64(data)
    except binascii.Error:
        raise ValueError("it is not valid base64; encode the whole file, once") from None


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError("it is no PNG, JPEG, WebP or GIF file, or its header is damaged; send one of those") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise ValueError(f"it is damaged or cut short ({error}); send the whole file") from None


def _check_size(image: Image.Image, max_pixels: int) -> None:
    """A file that takes more memory to decode than the plan has for a pixel may have fewer pixels."""
    kind, cost = "an image", float(IMAGE_BYTES_PER_PIXEL)
    if image.format == "WEBP":
        kind, cost = "a WebP image", _WEBP_BYTES_PER_PIXEL
    elif image.info.get("progressive"):  # each sample is kept, in two bytes, until the last scan
        samples = [across * down for _, across, down, _ in getattr(image, "layer", ())]
        kind, cost = "this progressive JPEG", max(4 + 2 * sum(samples) / max(*samples, 1), cost)
    most = int(max_pixels * IMAGE_BYTES_PER_PIXEL / cost)
    if image.width * image.height > most:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels, and {kind if most < max_pixels else 'an image'} may have "
            f"{most:,}; scale it down, or raise the server's --max-image-pixels"
        )


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show an image whose EXIF is damaged as it is stored
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent is shown on white."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb, lines = Image.new("RGB", image.size, None), max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, lines):
        strip = image.crop((0, top, image.width, min(top + lines, image.height)))
        if strip.mode == "I;16":  # `convert` would clip it, and leave nearly all of it white
            strip = Image.frombytes("L", strip.size, strip.tobytes(), "raw", "L;16")
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        rgb.paste(strip.convert("RGB"), (0, top))
    return rgb


def _resized(image: Image.Image, size: Size, resample: int) -> Image.Image:
    return image if image.size == size else image.resize(size, resample)
