"""Images as people send them become the pixels that transformers makes, and bad ones a refusal that names the part."""

import base64
import io
import json
import random
import shutil
import struct
import zlib
from functools import cache
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from PIL import Image as Pillow
from PIL import ImageOps, PngImagePlugin

from lockstep.router.errors import InvalidRequest
from tests.router.images.files import job_of, picture, pixels_of, saved, sent, units_of


@cache
def their_processor(folder):
    from transformers import Idefics3ImageProcessorPil

    return Idefics3ImageProcessorPil.from_pretrained(folder)


def theirs(folder, image):
    tiles = their_processor(folder)(image, do_rescale=False, do_normalize=False)["pixel_values"][0]
    return [np.asarray(tile).transpose(1, 2, 0).astype(np.uint8).tobytes() for tile in tiles]


def see_through(mode="RGBA"):
    image = picture()
    image.putalpha(picture(name="alpha").convert("L"))
    return image.convert(mode)


FILES = {
    "png": lambda: saved(picture()),
    "jpeg": lambda: saved(picture(), "JPEG"),
    "progressive": lambda: saved(picture(), "JPEG", progressive=True),
    "with a depth map": lambda: saved(picture(), "MPO", save_all=True, append_images=[picture(name="depth")]),
    "cmyk": lambda: saved(picture().convert("CMYK"), "JPEG"),
    "grey": lambda: saved(picture().convert("L"), "JPEG"),
    "one bit": lambda: saved(picture().convert("1")),
    "palette": lambda: saved(picture().convert("P")),
    "transparent": lambda: saved(see_through()),
    "transparent grey": lambda: saved(see_through("LA")),
    "transparent palette": lambda: saved(see_through().quantize(16)),
    "a transparent colour": lambda: saved(picture(), transparency=picture().getpixel((3, 3))),
    "webp": lambda: saved(see_through(), "WEBP"),
    "animated webp": lambda: saved(picture(), "WEBP", save_all=True, append_images=[picture(name="later")]),
    "animated gif": lambda: saved(picture(), "GIF", save_all=True, append_images=[picture(name="b")], transparency=5),
    "converted in strips": lambda: saved(see_through().resize((700, 900))),
}


@pytest.mark.parametrize("kind", FILES)
def test_the_pixels_are_those_of_transformers(rig, folder, kind):
    file = FILES[kind]()
    assert pixels_of(rig, file) == theirs(folder, Pillow.open(io.BytesIO(file)))


@pytest.mark.parametrize("changed", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 41}}])
def test_so_are_they_at_any_size(new_rig, folder, tmp_path, changed):
    config = shutil.copytree(folder, tmp_path / "model") / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changed))
    rig, choose, whole = new_rig(folder=config.parent), random.Random(0).randint, picture(300, 300)
    for size in [(1, 1), (1, 300), (300, 2), (24, 24), *((choose(4, 200), choose(4, 200)) for _ in range(20))]:
        image = whole.crop((0, 0, *size))
        assert pixels_of(rig, image) == theirs(config.parent, image), size


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_an_image_upright(rig, format):
    for orientation in range(10):
        (exif := Pillow.Exif())[0x0112] = orientation
        file = saved(picture(20, 60), format, exif=exif)
        assert pixels_of(rig, file) == pixels_of(rig, ImageOps.exif_transpose(Pillow.open(io.BytesIO(file))))


def test_odd_metadata_is_no_obstacle(rig):
    (history := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<step/>" * 400_000, zip=True)
    for options in ({"exif": b"Exif\0\0garbage"}, {"pnginfo": history}):
        assert pixels_of(rig, saved(picture(), **options)) == pixels_of(rig, picture())


def test_sixteen_bits_are_scaled_and_not_clipped(rig):
    grey = picture().convert("L")
    assert pixels_of(rig, Pillow.fromarray(np.asarray(grey).astype(np.uint16) * 257)) == pixels_of(rig, grey)


def test_every_spelling_of_a_data_url(rig):
    file = next(file for width in range(60, 70) if len(file := saved(picture(width=width))) % 3)
    text, expected = base64.b64encode(file).decode(), pixels_of(rig, file)
    for url in (
        f"data:image/jpeg;base64,{text}",
        f"DATA:;charset=utf-8;BASE64, {text}\n",
        f"data:image/png;base64,{base64.encodebytes(file).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(file).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png,{quote(file)}",
    ):
        assert pixels_of(rig, url) == expected
    assert pixels_of(rig, text, base64=True) == pixels_of(rig, f"data:;base64,{text}", base64=True) == expected


def test_low_detail_is_one_tile(rig):
    assert (len(units_of(rig, picture())), len(units_of(rig, picture(), low_detail=True))) == (5, 1)


def claiming(width, height):
    """A PNG whose header alone has that size."""
    file, header = saved(picture()), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: b"", "no PNG, JPEG, WebP or GIF"),
        (lambda: saved(picture(), "TIFF"), "no PNG, JPEG, WebP or GIF"),
        (lambda: "data:image/svg+xml,<svg/>", "no PNG, JPEG, WebP or GIF"),
        (lambda: "data:image/png;base64,\ud800abcde", "not valid base64"),
        (lambda: saved(picture())[:2000], "damaged or cut short"),
        (lambda: saved(picture(), "JPEG")[:-200], "damaged or cut short"),
        (lambda: saved(picture(), "WEBP")[:-200], "damaged or cut short"),
        (lambda: claiming(60_000, 50_000), "60000 x 50000 pixels, and an image may have 1,000,000"),
        (lambda: saved(Pillow.new("RGB", (800, 600)), "WEBP"), "a WebP image may have 400,000"),
        (
            lambda: saved(Pillow.new("RGB", (1000, 900)), "JPEG", progressive=True, subsampling=0),
            "this progressive JPEG may have 800,000",
        ),
        (lambda: saved(Pillow.new("RGB", (1_000_000, 1))), "takes more than 29 MiB to read"),
        (lambda: "", "neither an HTTP URL nor a data URL"),
        (lambda: "photo.jpg", "neither an HTTP URL nor a data URL"),
    ],
)
def test_a_bad_image_is_refused_by_name(rig, source, cause):
    with pytest.raises(InvalidRequest, match=f"`second`.*{cause}"):
        job_of(rig, sent(picture(), "first"), sent(source(), "second"))
    assert rig.budget.held_bytes == 0


def test_too_many_images_are_refused_before_any_is_read(rig):
    with pytest.raises(InvalidRequest, match="has 40 images, and `32` is the first over the limit of 32"):
        job_of(rig, *(sent(b"no image", str(index)) for index in range(40)))


def test_a_helper_that_died_is_replaced(new_rig):
    def helpers():
        return {child for child in psutil.Process().children() if "images.decoder" in " ".join(child.cmdline())}

    rig, others = new_rig(), helpers()
    expected = pixels_of(rig, picture())
    (helper,) = helpers() - others
    helper.kill()
    assert pixels_of(rig, saved(picture(), compress_level=0)) == expected
