"""A shard whose second step raises."""

from lockstep.shard import __main__ as process
from lockstep.shard.execution.runner import Runner

run = Runner.run


def run_or_raise(self, step, replay=True):
    if step.number == 1:
        raise RuntimeError("the device fell over\nand this is a detail")
    return run(self, step, replay)


if __name__ == "__main__":
    Runner.run = run_or_raise
    process.main()
