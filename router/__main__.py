"""The router's process. The launcher starts it, and its stdin is the control channel."""

import gc
import sys

from lockstep.proto.control import Channel, Failed
from lockstep.proto.runtime import logs
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.lifetime import die_with_launcher


def main() -> int:
    die_with_launcher()
    # Imports make long-lived objects only, so collecting meanwhile would just delay the launch.
    gc.disable()
    import uvloop

    from lockstep.router.lifecycle import Router

    gc.enable()
    channel = Channel.to_launcher()
    settings = channel.receive()
    if settings is None:
        return 0
    try:
        logs.configure(settings.log, "router")
        uvloop.run(Router(settings, channel).run())
    except StartupError as error:
        channel.send(Failed(str(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
