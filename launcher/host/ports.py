"""Ports, taken before anything is loaded and opened only when the server is ready."""

import contextlib
import errno
import ipaddress
import logging
import socket
import time
from dataclasses import dataclass

from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError

log = logging.getLogger(__name__)

_WILDCARDS = ("0.0.0.0", "::")
_RELEASE_WAIT_S = 2.0  # a launch that was just killed takes a moment to let go


@dataclass(frozen=True)
class Reservation:
    """A bound socket that does not listen yet.

    It has SO_REUSEADDR, so that the last launch's closed connections do not block the port. The kernel lets any
    number of such sockets share a port until one listens, and the claim covers that time.
    """

    bound: socket.socket
    claim: socket.socket

    @property
    def port(self) -> int:
        return int(self.bound.getsockname()[1])

    def close(self) -> None:
        self.bound.close()
        self.claim.close()


def listen_address(hostname: str) -> str:
    """The one address that --hostname stands for. Only a wildcard that is spelled out means every interface."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(hostname.strip("[]")))
    remedy = "give an address of this machine, or 0.0.0.0 for every interface"
    try:
        address = resolve(hostname)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot resolve --hostname {hostname!r} ({error}); {remedy}") from None
    if is_wildcard(address):
        raise StartupError(f"--hostname {hostname!r} resolves to {address}, which is no one address; {remedy}")
    log.info("--hostname %s is %s", hostname, address)
    return address


def resolve(name: str) -> str:
    """The name's first address, and an IPv4 one if it has any."""
    if name.lower() == "localhost":  # whatever the resolver says, or if there is none
        return "127.0.0.1"
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return _unmapped(address).is_loopback


def is_wildcard(address: str) -> bool:
    return _unmapped(address).is_unspecified


def _unmapped(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    parsed = ipaddress.ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def reserve(host: str, port: int, flag: str, host_flag: str = "--hostname") -> Reservation:
    deadline = time.monotonic() + _RELEASE_WAIT_S
    while True:
        try:
            return _reserve(host, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and time.monotonic() < deadline:
                time.sleep(0.05)
            elif error.errno == errno.EADDRINUSE:
                remedy = f"stop what holds it (see `lockstep ps`) or choose another with {flag}"
                raise StartupError(f"port {port} is already in use on {host}; {remedy}") from None
            elif error.errno == errno.EACCES:
                raise StartupError(f"this user may not open port {port}; choose {flag} above 1023") from None
            else:
                remedy = f"{host_flag} must be an address of this machine"
                raise StartupError(f"cannot bind {host}: {error.strerror}; {remedy}") from None


def check_socket_is_free(path: str) -> None:
    """The router takes the path under a lock once it can serve. This spares loading a model only to hear no."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        probe.connect(path)
        raise StartupError(f"another launch is serving {path}; stop it, or choose another --grpc-uds")


def _reserve(host: str, port: int) -> Reservation:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        return Reservation(bound, _claim(host, bound.getsockname()[1]))
    except OSError:
        bound.close()
        raise


def _claim(host: str, port: int) -> socket.socket:
    if holder := claims.claim(f"port/{port}/{host}"):
        others = set(claims.held(f"port/{port}/")) - {host}
        if not any(host in _WILDCARDS or other in _WILDCARDS for other in others):
            return holder
        holder.close()
    raise OSError(errno.EADDRINUSE, "claimed by another launch")
