"""A shard process. The launcher starts it, sends its settings over stdin, and ends it."""

import gc
import logging
import os
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

from lockstep.proto.control import Channel, Failed, Listening
from lockstep.proto.runtime import logs
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.lifetime import die_with_launcher
from lockstep.proto.runtime.pretrained import Helper

log = logging.getLogger("lockstep.shard")


def main() -> NoReturn:
    die_with_launcher()
    transformers = Helper()
    # Importing torch makes objects by the hundred thousand, and no garbage. It overlaps with the launcher's download.
    gc.disable()
    from lockstep.shard.startup import start

    gc.freeze()
    gc.enable()

    channel = Channel.to_launcher()
    if (settings := channel.receive()) is None:
        _exit(0)
    held = ExitStack()
    try:
        logs.configure(settings.log, f"shard {settings.replica}.{settings.rank}")
        server, address = start(settings, partial(_fail, channel), held, transformers)
    except Exception as error:
        _fail(channel, "start-up", error)
    gc.freeze()  # what exists by now lasts, and a full collection over it would stall a step for 100 ms
    channel.send(Listening(address))
    channel.receive()  # until the launcher hangs up
    server.stop(grace=None)
    _exit(0)


def _fail(channel: Channel, doing: str, error: Exception) -> NoReturn:
    """The launcher logs the message, with the rank. A rank that has broken cannot go on: the others are out of step."""
    try:
        if isinstance(error, StartupError):
            logs.flush()
            channel.send(Failed(str(error)))
        else:
            log.error("%s failed", doing.capitalize(), exc_info=error)
            logs.flush()
            cause = str(error).strip().partition("\n")[0]
            channel.send(Failed(f"{doing} raised {type(error).__name__}: {cause}"))
    finally:
        _exit(1)


def _exit(status: int) -> NoReturn:
    """At once and from any thread. An orderly exit would wait for threads that may be inside a gather."""
    try:
        logs.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
