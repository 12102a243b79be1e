"""Names that one launch holds against all others: of ports, cores, memory and run directories.

A claim is a bound abstract Unix socket. It needs no folder and no lock, holds across users, and ends with its process.
Any user can bind any name, so what `held` returns is input from strangers.
"""

import contextlib
import errno
import os
import re
import socket
import struct
from pathlib import Path

CPU_LAUNCHES = "cpu/"  # each CPU launch's launcher holds a name under this from its start

_PREFIX = "lockstep/"
_CREDENTIALS = struct.Struct("iII")  # pid, user, group
_OUR_PROGRAMS = re.compile(rb"(.*/)?(lockstep|text-generation-launcher)|lockstep\.(shard|launcher\.main)")


def claim(name: str) -> socket.socket | None:
    """Holds the name until the socket is closed; None if it is held already."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(_address(name))
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    holder.listen(socket.SOMAXCONN)  # only so that `vouched` can ask the kernel who holds it
    return holder


def held(start: str) -> list[str]:
    """The rest of every held name that starts like this."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n")
    return sorted({rest for line in lines if (rest := line.partition(f" @{_PREFIX}{start}")[2])})


def vouched(start: str) -> dict[str, int]:
    """Those of `held` that this user, root or a Lockstep process holds, each with its holder's pid. It never waits."""
    found = {}
    for rest in held(start):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(_address(start + rest))
            credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(credentials)
            if user in (0, os.geteuid()) or _runs_lockstep(pid):
                found[rest] = pid
    return found


def _runs_lockstep(pid: int) -> bool:
    return any(map(_OUR_PROGRAMS.fullmatch, Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:4]))


def _address(name: str) -> bytes:
    return os.fsencode(f"\0{_PREFIX}{name}")
