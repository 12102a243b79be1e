"""Ties a child's life to its launcher's."""

import ctypes
import os
import select
import signal

_PR_SET_PDEATHSIG = 1


def die_with_launcher() -> None:
    """Has the kernel kill this process when its parent ends, even if this one is stopped or deep in a kernel call."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    # The request comes too late if the parent has already ended, in which case the control channel has hung up.
    channel = select.poll()
    channel.register(0, select.POLLHUP)
    if any(events & select.POLLHUP for _, events in channel.poll(0)):
        os._exit(1)
