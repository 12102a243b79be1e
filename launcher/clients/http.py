"""The HTTP client that the tools share. It assumes nothing of a server beyond the public APIs."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from lockstep.launcher.clients.terminal import ServerError

_CONNECT_TIMEOUT_S = 30
_MAX_LINE_BYTES = 8 << 20
_MAX_MESSAGE_CHARS = 300


class HttpClient:
    """Every failure is a ServerError. `timeout_s` bounds a silence, not a whole answer.

    A pooled connection that the server closes while it idles fails a request that did nothing wrong, so `keep_alive`
    is only for callers that try again.
    """

    def __init__(
        self, url: str, api_key: str | None = None, timeout_s: float | None = 600, *, keep_alive: bool = False
    ) -> None:
        self.url = base_url(url)
        self._timeout_s = timeout_s
        self._keep_alive = keep_alive
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not self._keep_alive),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=self._timeout_s),
            headers=self._headers,
            read_bufsize=_MAX_LINE_BYTES // 2,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, path: str, body: dict[str, Any] | None = None, replica: int | None = None) -> dict[str, Any]:
        """A POST, or a GET where there is no body. A reply that is a bare list, as TEI's are, comes as `data`."""
        headers = None if replica is None else {"x-replica": str(replica)}
        async with self._open(path, body, headers) as response:
            if headers and response.headers.get("x-replica") != str(replica):
                raise ServerError(f"{self.url} did not send the request to that replica", 503)
            return self._parse(await response.read())

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        async with self._open(path, body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield self._parse(data)

    async def optional(self, path: str) -> dict[str, Any]:
        """What a route says, or nothing where the server answers but lacks it."""
        try:
            return await self.call(path)
        except ServerError as error:
            if error.status in (None, 401):
                raise
            return {}

    async def models(self) -> list[str]:
        listed = (await self.optional("/v1/models")).get("data")
        entries = (each for each in listed if isinstance(each, dict)) if isinstance(listed, list) else ()
        return [name for each in entries if isinstance(name := each.get("id"), str)]

    async def default_model(self) -> str:
        return next(iter(await self.models()), "tgi")

    async def is_router(self) -> bool:
        """Whether it lists workers, as vllm-router and smg do. They pass on only some routes and fields."""
        return "workers" in await self.optional("/workers")

    @asynccontextmanager
    async def _open(
        self, path: str, body: dict[str, Any] | None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, self.url + path, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    remedy = "; pass the server's key with --api-key" if response.status == 401 else ""
                    said = _said(await response.read())
                    reason = _reason(said) or response.reason or ""
                    message = f"{self.url}{path} answered {response.status}: {reason}{remedy}"
                    raise ServerError(message, response.status, reason, said)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ServerError(f"cannot reach {self.url} ({error.os_error}); is the server running there?") from None
        except TimeoutError:
            raise ServerError(f"{self.url}{path} was silent for too long; raise --timeout") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            raise ServerError(f"the call to {self.url}{path} broke off: {error}") from None

    def _parse(self, data: bytes) -> dict[str, Any]:
        if isinstance(value := _said(data), list):
            return {"data": value}
        if not isinstance(value, dict):
            raise ServerError(f"{self.url} answered with something other than a JSON object; check the URL", 200)
        if value.get("error"):
            raise ServerError(f"{self.url} reported an error: {_reason(value)}", 200)
        return value


def base_url(url: str) -> str:
    """Takes `host:port`, and the `/v1` that OpenAI's clients are given."""
    full = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(full)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ServerError(f"{url!r} is not a server's address; write it as http://HOST:PORT")
    return full.rstrip("/").removesuffix("/v1")


def _said(body: bytes) -> Any:
    """As JSON, or else as text."""
    try:
        return json.loads(body)
    except ValueError:
        return body.decode(errors="replace")


def _reason(said: Any) -> str:
    """The message in TGI's or OpenAI's error shape, or else all that was said."""
    match said:
        case {"error": {"message": str(text)}} | {"error": str(text)} | str(text):
            pass
        case _:
            text = json.dumps(said)
    return " ".join(text.split())[:_MAX_MESSAGE_CHARS]
