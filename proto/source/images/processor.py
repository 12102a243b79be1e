"""How a model reads images, as arithmetic on sizes. A family fills this in, and never touches a pixel."""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from lockstep.proto.source.fields import Fields

BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # Pillow's numbers, which the processors' files use
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LOW_DETAIL_EDGE = 512  # as at OpenAI
Channels = tuple[float, float, float]


class Size(NamedTuple):
    height: int
    width: int


class Cut(NamedTuple):
    """One unit of the tower's work: a tile, or a whole image."""

    size: Size  # the box is resized to this
    rows: int  # that the tower gives for it
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom. None: all of the image
    grid: Size | None = None  # of its rows, where the decoder's rope has three axes
    early: bool = False  # it is taken before the last of the layout's resizes


class Layout(NamedTuple):
    """What becomes of an image of some size."""

    # In place of the marker: ids, and text in which special tokens count. The units' rows go to its placeholders.
    tokens: tuple[int | str, ...]
    units: tuple[Cut, ...]
    resizes: tuple[Size, ...] = ()  # of the whole image, in turn, before the units are cut from it


@dataclass(frozen=True)
class Pixels:
    """The settings that every processor has."""

    resample: int
    rescale: float
    mean: Channels
    std: Channels

    @classmethod
    def read(
        cls,
        processor: Fields,
        resample: int = BICUBIC,
        mean: Channels = (0.5, 0.5, 0.5),
        std: Channels = (0.5, 0.5, 0.5),
        normalize: bool = True,
    ) -> "Pixels":
        """The arguments are the defaults of the family's class in transformers."""
        normalize = processor.flag("do_normalize", normalize)
        pixels = cls(
            processor.integer("resample", resample, minimum=0, maximum=5),
            processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0,
            _channels(processor, "image_mean", mean) if normalize else (0.0, 0.0, 0.0),
            _channels(processor, "image_std", std) if normalize else (1.0, 1.0, 1.0),
        )
        if not all(pixels.std):
            raise processor.invalid("image_std", "three numbers that are not zero")
        return pixels

    def table(self) -> npt.NDArray[np.float32]:
        """[3, 256]: what the tower reads for each byte of each channel, rounded as transformers rounds it."""
        mean, std = (np.array(each, np.float32)[:, None] for each in (self.mean, self.std))
        return ((np.arange(256, dtype=np.float64) * self.rescale).astype(np.float32) - mean) / std


@dataclass(frozen=True)
class ImageFiles:
    """What a family's processor is read from."""

    config: Fields  # the whole model's, with --config-override applied
    image_processor: Fields
    processor: Fields  # processor_config.json, which may be empty
    max_patches: int  # of a unit. A family that takes any size scales an image down to this


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    """The launcher, the router and the shards all read the same one. Every field is part of the fingerprint."""

    pixels: Pixels
    patch: int  # the side of a patch, in pixels
    max_patches: int  # of the largest unit
    max_rows: int  # of the largest unit
    max_units: int = 1  # of one image
    bidirectional: bool = False  # in the decoder, the rows of a unit see each other
    placeholder_id: int  # the token whose embedding a row replaces
    marker_id: int  # the token that a chat template writes for an image, and that `Layout.tokens` replaces
    # What a template writes on either side of the marker. We write it where no template does, as in a raw prompt.
    before: tuple[int | str, ...] = ()
    after: tuple[int | str, ...] = ()

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """`size` is the upright image's. Raises ValueError, with words for the client, if it cannot be read."""

    def low_detail_layout(self, size: Size) -> Layout:
        """That of the image once it is scaled down to fit a small square."""
        scale = min(_LOW_DETAIL_EDGE / max(size), 1)
        small = Size(*(max(round(side * scale), 1) for side in size))
        layout = self.layout(small)
        return layout._replace(resizes=(small, *layout.resizes))

    @property
    def settings(self) -> str:
        return json.dumps([type(self).__name__, asdict(self)], sort_keys=True)

    @property
    def max_unit_bytes(self) -> int:
        return 3 * self.patch**2 * self.max_patches


def token_id(config: Fields, name: str, default: int) -> int:
    """Older configs call it an index."""
    return config.integer(f"{name}_token_id", config.integer(f"{name}_token_index", default, minimum=0), minimum=0)


def _channels(processor: Fields, key: str, default: Channels) -> Channels:
    match processor.values[key] if processor.has(key) else default:
        case int(value) | float(value):
            return value, value, value
        case [int() | float() as red, int() | float() as green, int() | float() as blue]:
            return red, green, blue
    raise processor.invalid(key, "three numbers")
