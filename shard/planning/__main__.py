"""What `lockstep plan` starts. It needs only the model's configs."""

import sys

from lockstep.proto.control import Channel, Failed
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.lifetime import die_with_launcher
from lockstep.proto.runtime.pretrained import Helper


def main() -> int:
    die_with_launcher()
    transformers = Helper()  # imports beside torch
    from lockstep.shard.planning.drafting import with_default_drafter
    from lockstep.shard.planning.planner import make_planner
    from lockstep.shard.planning.report import as_json, render

    channel = Channel.to_launcher()
    if (settings := channel.receive()) is None:
        return 0
    try:
        with transformers:
            planner = make_planner(settings, transformers.resolve_config)
        print((as_json if "--json" in sys.argv else render)(*with_default_drafter(planner, planner.plan())))
    except StartupError as error:
        channel.send(Failed(str(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
