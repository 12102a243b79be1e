"""Image files, and what the router makes of them."""

import io

from PIL import Image as Pillow

from lockstep.router.images.sent import Image, place
from tests.support.vision import draw


def picture(height=40, width=60, name="picture"):
    return Pillow.fromarray(draw(height, width, name))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def sent(source, name="part", **fields):
    return Image(saved(source) if isinstance(source, Pillow.Image) else source, name, **fields)


def job_of(rig, *parts, **fields):
    prompt, images = place(parts)
    ticket = rig.start(prompt, images=images, **fields)
    rig.streams.close(ticket)
    return ticket.generations[0].job


def units_of(rig, source, **fields):
    return [placement.unit for placement in job_of(rig, sent(source, **fields)).pictures]


def pixels_of(rig, source, **fields):
    return [unit.pixels for unit in units_of(rig, source, **fields)]
