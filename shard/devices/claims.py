"""Who holds how much of a GPU or a host. Launches claim before they load, when the memory still looks free.

There is no lock for anyone to keep. A launch publishes its claim and then looks again, so of two that race, at least
one sees the other. If they do not fit together it withdraws, and tries again a moment later.
"""

import hashlib
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.units import show_bytes

RETRIES = 10
LONGEST_PAUSE_S = 0.05
_NAME = re.compile(r"\w{8}/(\d{1,15})/(\d{1,7})/([\w-]*)/([\w./-]*)", re.ASCII)


@dataclass(frozen=True)
class Memory:
    """A GPU's, a machine's, or a cgroup's limit."""

    id: str  # that all who share it agree on
    name: str
    total_bytes: int
    remedy: Callable[[int], str]  # for a launch that needs more than the bytes that are left
    launchers: frozenset[int] = frozenset()  # the pids of all launches in it, which may not have claimed yet

    @property
    def prefix(self) -> str:
        return f"memory/{hashlib.sha256(self.id.encode()).hexdigest()[:12]}/"


@dataclass(frozen=True)
class Claim:
    """Claims with one instance and pid are for the same bytes: each CPU shard claims for its whole launch."""

    instance_id: str
    model_id: str
    pid: int
    num_bytes: int

    @property
    def owner(self) -> tuple[str, int]:
        return self.instance_id, self.pid

    def __str__(self) -> str:
        return f"launch {self.instance_id} of {self.model_id} (pid {self.pid}) holds {show_bytes(self.num_bytes)}"


def take(memories: Sequence[Memory], needed: Claim, growth_bytes: int, held: ExitStack) -> int:
    """Claims what is needed of each memory and a share of the growth, until `held` closes. Returns the bytes."""

    def attempt() -> int:
        seen = {memory: list(_claims_on(memory)) for memory in memories}
        arrived = {needed.pid, *(each.pid for found in seen.values() for each in found)}
        grants = (
            _grant(memory, found, needed, growth_bytes, len(memory.launchers - arrived))
            for memory, found in seen.items()
        )
        claim = replace(needed, num_bytes=min(grants))
        with ExitStack() as published:
            for memory in memories:
                published.enter_context(_publish(memory, claim))
                _grant(memory, _claims_on(memory), claim)
            held.push(published.pop_all())
        return claim.num_bytes

    for _ in range(RETRIES):
        with suppress(StartupError):
            return attempt()
        time.sleep(random.uniform(0, LONGEST_PAUSE_S))
    return attempt()


def gpu_remedy(left_bytes: int, total_bytes: int) -> str:
    percent = 100 * left_bytes // total_bytes
    share = f", or pass --cuda-memory-fraction {percent / 100:g}" if percent >= 5 else ""
    return f"choose another GPU with CUDA_VISIBLE_DEVICES{share}"


def _grant(memory: Memory, found: Iterable[Claim], needed: Claim, growth_bytes: int = 0, starting: int = 0) -> int:
    """The bytes that a launch may hold beside these claims, and beside launches that have yet to make theirs."""
    others = {each.owner: each for each in sorted(found, key=lambda each: each.num_bytes)}
    own = others.pop(needed.owner, None)
    left = max(memory.total_bytes - sum(other.num_bytes for other in others.values()), 0)
    if needed.num_bytes > left:
        raise StartupError(
            f"this launch needs {show_bytes(needed.num_bytes)} of {memory.name}, which has "
            f"{show_bytes(memory.total_bytes)}, but {' and '.join(map(str, others.values()))}; {memory.remedy(left)}"
        )
    share = left - needed.num_bytes
    if own:
        share = min(share, own.num_bytes - needed.num_bytes)
    elif neighbours := len(others) + starting:
        # Those that are starting are taken to need what this one does. Shares fall quickly, to leave room for more.
        share = (share - starting * needed.num_bytes) // (2 * (neighbours + 1))
    return needed.num_bytes + max(0, min(growth_bytes, share))


def _claims_on(memory: Memory) -> Iterator[Claim]:
    for name in claims.vouched(memory.prefix):
        if found := _NAME.fullmatch(name):
            num_bytes, pid, instance_id, model_id = found.groups()
            yield Claim(instance_id, model_id, int(pid), int(num_bytes))


@contextmanager
def _publish(memory: Memory, claim: Claim) -> Iterator[None]:
    model_id = re.sub(r"[^\w./-]", "-", claim.model_id, flags=re.ASCII)[-32:]  # a socket's name has 107 bytes
    facts = f"{claim.num_bytes}/{claim.pid}/{claim.instance_id}/{model_id}"
    while not (holder := claims.claim(f"{memory.prefix}{secrets.token_hex(4)}/{facts}")):
        pass
    with holder:
        (answering := threading.Thread(target=_hang_up, args=[holder], name="claim", daemon=True)).start()
        try:
            yield
        finally:
            holder.shutdown(socket.SHUT_RDWR)
            answering.join()


def _hang_up(holder: socket.socket) -> None:
    """Every launch that looks at a claim connects to it, and a full backlog would hide it from the next."""
    with suppress(OSError):
        while True:
            holder.accept()[0].close()
