"""Fetches images from the hosts that --allowed-image-host lists, and opens no connection to any other."""

import asyncio
import io
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

import aiohttp
from yarl import URL

from lockstep.proto.release import VERSION
from lockstep.router.errors import InvalidRequest
from lockstep.router.limits import IMAGE_FETCH_SECONDS, MAX_IMAGE_REDIRECTS, MAX_IMAGE_URL_CHARS

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"lockstep/{VERSION}", "Accept-Encoding": "identity"}
_INSTEAD = "send the image itself, in base64"


class Fetcher:
    """A message names a URL's host alone, since the rest may be a signature."""

    def __init__(self, hosts: Collection[str], max_bytes: int) -> None:
        self._hosts = [URL(f"//{host}") for host in hosts]
        self._max_bytes = max_bytes

    def allowed(self, text: str, name: str, base: URL | None = None) -> URL:
        """`base` is the URL that redirects to it."""
        does = f"`{name}` {'is redirected to' if base else 'is'}"
        try:
            url = URL(text.strip()) if len(text) <= MAX_IMAGE_URL_CHARS else URL()
            url = base.join(url) if base else url
            host, port = url.raw_host, url.port
        except ValueError:
            host = None
        if not host or url.scheme not in ("http", "https"):
            raise InvalidRequest(f"{does} neither an HTTP URL nor a data URL, such as data:image/png;base64,...")
        if not any(_lists(listed, url) for listed in self._hosts):
            where = host if url.is_default_port() else f"{host}:{port}"
            raise InvalidRequest(
                f"{does} a URL at {where[:300]}, which the server's --allowed-image-host does not list; {_INSTEAD}"
            )
        return url

    async def fetch(self, url: URL, name: str, reserve: Callable[[int], None]) -> bytes:
        """Reserves the file's bytes as they come. A session lasts one image, so clients share no cookie."""
        try:
            async with (
                asyncio.timeout(IMAGE_FETCH_SECONDS),
                aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
            ):
                for _ in range(MAX_IMAGE_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            return await self._read(response, reserve)
                        url = self.allowed(response.headers["Location"], name, url)
            problem = f"it is redirected more than {MAX_IMAGE_REDIRECTS} times"
        except TimeoutError:
            problem = f"it takes more than {IMAGE_FETCH_SECONDS:g} s"
        except aiohttp.ClientConnectorError as error:
            problem = f"no connection: {error.strerror}"
        except _Unfit as error:
            problem = str(error)
        except (aiohttp.ClientError, ValueError) as error:
            problem = f"the exchange failed with {type(error).__name__}"
        raise InvalidRequest(
            f"`{name}` could not be fetched from {url.raw_host}: {problem}; check its URL, or {_INSTEAD}"
        )

    async def _read(self, response: aiohttp.ClientResponse, reserve: Callable[[int], None]) -> bytes:
        if response.status != 200:
            raise _Unfit(f"the status is {response.status}")
        file = io.BytesIO()
        async for piece in response.content.iter_any():
            if max(file.tell() + len(piece), response.content_length or 0) > self._max_bytes:
                raise _Unfit(f"it is larger than --payload-limit, {self._max_bytes:,} bytes")
            reserve(len(piece))
            file.write(piece)
        return file.getvalue()


class _Unfit(Exception):
    """The host answered, but not with a file that we take."""


def _lists(listed: URL, url: URL) -> bool:
    """A host that is listed without a port is allowed at its scheme's."""
    at_port = url.port == listed.explicit_port if listed.explicit_port else url.is_default_port()
    return at_port and fnmatchcase(url.raw_host or "", listed.raw_host or "")
