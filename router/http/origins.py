"""Which web pages may call the server: its own, and those of --cors-allow-origin.

A page can also point a name of its own at this machine, and then counts as the same origin in its browser. So the
server takes a page for its own only under a name that nobody else can point anywhere.
"""

import ipaddress
import socket
from collections.abc import Collection, Mapping

from aiohttp import web

from lockstep.router.errors import HttpError

_SHOWN_CHARS = 256


class Origins:
    def __init__(self, listed: Collection[str], host_name: str) -> None:
        """`host_name` is --hostname as it was typed."""
        self._listed = {origin.lower().rstrip("/") for origin in listed}
        names = ("localhost", socket.gethostname(), host_name, *map(_authority, self._listed))
        self._own_names = set(map(_name, names))

    def refusal(self, request: web.BaseRequest, has_key: bool) -> HttpError | None:
        if "*" in self._listed:
            return None
        headers = request.headers
        page, host = headers.get("origin", "").lower(), headers.get("host", "localhost").lower()
        if page in self._listed:
            return None
        own_name = has_key or self._is_own(_name(host))
        if page and not (own_name and _authority(page) == host):
            return _forbidden(f"Pages of {page[:_SHOWN_CHARS]} may not call this server", page)
        if not page and _is_embedded_elsewhere(headers):
            return _forbidden("Pages of other origins may not call this server", "ORIGIN")
        if not own_name and _came_over_loopback(request):
            return _forbidden(f"This server is not known as {host[:_SHOWN_CHARS]}", f"http://{host}")
        return None

    def headers(self, request: web.BaseRequest) -> dict[str, str]:
        if "*" in self._listed:
            return {"access-control-allow-origin": "*", "access-control-expose-headers": "*"}
        page = request.headers.get("origin", "")
        if page.lower() in self._listed:
            return {"access-control-allow-origin": page, "access-control-expose-headers": "*", "vary": "origin"}
        return {"vary": "origin"}

    def _is_own(self, name: str) -> bool:
        return name in self._own_names or name.endswith(".localhost") or _address(name) is not None


def preflight_response(headers: dict[str, str]) -> web.Response:
    if "access-control-allow-origin" in headers:
        headers["access-control-allow-methods"] = "GET, POST"
        # The wildcard, for the headers that SDKs add, does not cover `authorization`.
        headers["access-control-allow-headers"] = "authorization, content-type, *"
        headers["access-control-max-age"] = "600"
    return web.Response(headers=headers)


def _forbidden(cause: str, origin: str) -> HttpError:
    remedy = f"to allow it, launch with --cors-allow-origin {origin[:_SHOWN_CHARS]}"
    return HttpError(403, f"{cause}; {remedy}", "forbidden")


def _is_embedded_elsewhere(headers: Mapping[str, str]) -> bool:
    """An image, script or frame sends no `Origin`. A link that the user follows is let through."""
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"


def _came_over_loopback(request: web.BaseRequest) -> bool:
    address = _address(request.get_extra_info("sockname", ("",))[0])
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _authority(origin: str) -> str:
    return origin.partition("://")[2]


def _name(authority: str) -> str:
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().removesuffix(".")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
