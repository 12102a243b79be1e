"""Pictures for the tools to send: a user's files, and drawn ones."""

import base64
import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.launcher.clients.terminal import CommandError

_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".gif": "gif"}


def image_url(name: str) -> str:
    """A file becomes a data URL. An address is the server's to fetch."""
    if name.startswith(("http://", "https://", "data:")):
        return name
    path = Path(name)
    if not (format := _FORMATS.get(path.suffix.lower())):
        raise CommandError(f"{name!r} is not a picture's name, which ends in one of {', '.join(_FORMATS)}")
    try:
        return _data_url(path.expanduser().read_bytes(), format)
    except (OSError, RuntimeError, ValueError) as error:
        raise CommandError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def random_image(rng: random.Random) -> str:
    """Coloured squares. It is wide, since some models scale the longer side up and then pay for each tile."""
    from PIL import Image

    with io.BytesIO() as file:
        Image.frombytes("RGB", (16, 4), rng.randbytes(192)).resize((448, 112), Image.Resampling.NEAREST).save(
            file, "png"
        )
        return _data_url(file.getvalue(), "png")


def user_message(text: str, image_urls: Sequence[str]) -> dict[str, Any]:
    """In OpenAI's shape, with the pictures first, as models are trained."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _data_url(data: bytes, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(data).decode()}"
