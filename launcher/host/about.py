"""What --env prints."""

import contextlib
import os
import platform
from importlib import metadata

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cli.options import declarations
from lockstep.launcher.host import machine
from lockstep.proto.release import release

_PACKAGES = ("torch", "triton", "tokenizers", "grpcio", "aiohttp", "llguidance", "huggingface-hub")


def environment(flags: Flags) -> str:
    packages = []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    cpus, gpus = machine.find_cpus(), machine.find_gpus(os.environ)
    given = [
        f"{flags.sources[name]}={'(hidden)' if declared.secret else getattr(flags, name)}"
        for name, declared, _ in declarations(Flags)
        if name in flags.sources
    ]
    return "\n".join(
        [
            "Runtime environment:",
            f"Lockstep {release()}, Python {platform.python_version()}, {platform.platform()}",
            f"Packages: {', '.join(packages)}",
            f"CPUs: {cpus.count} on {len(cpus.nodes)} NUMA node(s), cgroup quota {cpus.quota:g}",
            f"GPUs: {', '.join(f'{size / 2**30:.1f} GiB' for size in gpus.sizes) or gpus.absent}",
            f"Given: {' '.join(given)}",
        ]
    )
