"""Summed PSS stays within --memory-limit under the largest images that the limits admit."""

import base64
import io
import math
import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from PIL import Image

from lockstep.proto.settings import ImageSettings
from tests.shard.planning.test_memory import planned, status_bytes
from tests.support.server import Server
from tests.support.vision import write_idefics3


def largest(pixels):
    """The costliest files of each kind: a copy for the colours and one for the turn, or a decoder's own buffers."""
    (exif := Image.Exif())[0x0112] = 6
    for mode, share, format, options in (
        ("RGBA", 1, "PNG", {"compress_level": 1}),
        ("CMYK", 1, "JPEG", {}),
        ("RGB", 1, "JPEG", {"progressive": True}),
        ("CMYK", 8 / 12, "JPEG", {"progressive": True}),
        ("RGBA", 8 / 20, "WEBP", {"lossless": True, "method": 0}),
    ):
        side = math.isqrt(int(pixels * share))
        Image.new(mode, (side, side), (200, 100, 50, 128)).save(file := io.BytesIO(), format, exif=exif, **options)
        yield file.getvalue()


@pytest.mark.parametrize(
    ("pixels", "payload", "limit"),
    [
        (6_000_000, 8_000_000, 1000 << 20),
        pytest.param(ImageSettings.max_pixels, 40_000_000, 2000 << 20, marks=pytest.mark.soak, id="the defaults"),
    ],
)
def test_the_largest_images_stay_within_the_memory_limit(tmp_path, pixels, payload, limit):
    files = list(largest(pixels))

    def ask(file):
        """The body is filled to its limit with bytes that a decoder ignores."""
        filled = file + os.urandom(payload * 3 // 4 - 1000 - len(file))
        part = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(filled).decode()}"}}
        return server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1})

    flags = ("--memory-limit", limit, "--max-image-pixels", pixels, "--payload-limit", payload)
    with Server(write_idefics3(tmp_path), *flags, "--max-batch-total-tokens", 1024) as server:
        idle, peak = server.summed_pss(), 0
        with ThreadPoolExecutor(12) as pool:
            crowd = [pool.submit(ask, files[index % len(files)]) for index in range(12)]
            while wait(crowd, timeout=0.02).not_done:
                peak = max(peak, server.summed_pss())
        assert {each.result().status_code for each in crowd} - {429} == {200}
        for file in files:
            assert (reply := ask(file)).status_code == 200, reply.text
        assert idle + 4 * pixels < peak <= planned(server.log(), "whole launch") <= limit

        # The kernel's high-water marks miss no peak.
        own = [each for each in server.processes() if each.pid not in server.shard_pids()]
        most = sum(status_bytes(each.pid, "VmHWM") - status_bytes(each.pid, "RssFile") for each in own)
        assert most <= planned(server.log(), "whole launch") - planned(server.log(), "each shard")
