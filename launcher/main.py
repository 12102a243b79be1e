"""The three executables. Importing torch is most of a launch, so a shard starts on it before flags are even parsed."""

import signal
import sys
from typing import NoReturn

from lockstep.launcher.supervise.process import Spawner, stop_signals

_NOT_SERVING = {"-h", "--help", "-V", "--version"}


def launcher() -> int:
    spawner = _prepare_to_serve()
    from lockstep.launcher import commands

    with spawner:
        return commands.run(commands.launcher_app(spawner))


def lockstep() -> int:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    spawner = _prepare_to_serve() if command == "serve" else Spawner()
    from lockstep.launcher import commands

    with spawner:
        return commands.run(commands.lockstep_app(spawner, with_tools=command not in ("serve", "plan", "ps")))


def server() -> int:
    from lockstep.launcher import commands

    return commands.run(commands.server_app())


def _prepare_to_serve() -> Spawner:
    for number in stop_signals():
        signal.signal(number, _exit_cleanly)
    spawner = Spawner()
    if _NOT_SERVING.isdisjoint(sys.argv):
        spawner.start_first_shard()
    return spawner


def _exit_cleanly(*_: object) -> NoReturn:
    sys.exit(0)


if __name__ == "__main__":
    sys.exit(launcher())
