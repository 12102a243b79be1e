"""Names that one launch holds against all others: of ports, cores and run directories.

A claim is a bound abstract Unix socket. It needs no writable folder, holds across users, and ends with its process.
"""

import errno
import os
import socket
from pathlib import Path

_PREFIX = "lockstep/"


def claim(name: str) -> socket.socket | None:
    """Holds the name until the socket is closed; None if it is held already."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(os.fsencode(f"\0{_PREFIX}{name}"))
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder


def held(start: str) -> list[str]:
    """The rest of every held name that starts like this."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    return sorted({rest for line in lines if (rest := line.partition(f" @{_PREFIX}{start}")[2])})
