import fcntl
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

import pytest

from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.devices.claims import Claim, Memory, gpu_remedy, take
from tests.launcher.helpers import answer, failure, started, with_mounts
from tests.support.checkpoints import write_checkpoint
from tests.support.server import LAUNCHER, Server

GIB = 2**30
NOBODY = 65534
HOLDER = """
import contextlib, os, sys
from lockstep.shard.devices.claims import Claim, Memory, take
os.setuid(int(sys.argv[-1]))
with contextlib.ExitStack() as held:
    take([Memory(sys.argv[-2], "", 80 << 30, str)], Claim("first", "org/model", 77, 48 << 30), 0, held)
    print(flush=True)
    input()
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")


@pytest.fixture
def memory(tmp_path):
    return Memory(str(tmp_path), "cuda:0", 80 * GIB, partial(gpu_remedy, total_bytes=80 * GIB))


@pytest.fixture
def held():
    with ExitStack() as held:
        yield held


def claim(memory, held, gib, growth=0, launch=1):
    return take([memory], Claim("other", "model", launch, gib * GIB), growth * GIB, held) / GIB


@contextmanager
def holder(memory, user, program="lockstep.shard"):
    """Holds 48 GiB, with a shard's command line or another."""
    command = [sys.executable, "-Pc", HOLDER, program, memory.id, str(user)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("user", [os.geteuid(), pytest.param(NOBODY, marks=as_root)], ids=["same user", "another"])
def test_a_launch_that_cannot_fit_names_the_holder_whose_claim_dies_with_it(memory, held, user):
    with holder(memory, user):
        with pytest.raises(StartupError) as refusal:
            claim(memory, held, 33)
        assert "launch first of org/model (pid 77) holds 48.00 GiB" in str(refusal.value)
        assert str(refusal.value).endswith("CUDA_VISIBLE_DEVICES, or pass --cuda-memory-fraction 0.4")
        assert claim(memory, held, 32) == 32
        assert claim(replace(memory, id=f"{memory.id}/another"), held, 80) == 80
    assert claim(memory, held, 48, launch=2) == 48


@as_root
def test_what_another_users_program_claims_counts_for_nothing(memory, held):
    with holder(memory, NOBODY, program="something else"):
        assert claim(memory, held, 1, growth=79) == 80


def test_names_that_are_no_claims_hold_nothing(memory, held):
    forged_line = f"x\n @lockstep/{memory.prefix}00000000/{80 * GIB}/1/a/b"
    for name in ("junk", f"00000000/-{GIB}/1/a/b", "00000000/²/1/a/b", "\udcff", forged_line):
        held.enter_context(claims.claim(memory.prefix + name))
    assert claim(memory, held, 1, growth=100) == 80


def test_a_claim_is_seen_however_often_it_was_looked_at(memory, held, monkeypatch):
    monkeypatch.setattr(socket, "SOMAXCONN", 8)
    claim(memory, held, 80)
    for launch in (2, 3):
        with pytest.raises(StartupError):
            claim(memory, held, 1, launch=launch)


def test_of_launches_that_start_together_exactly_those_that_fit_get_the_card(memory, held):
    def attempt(launch):
        with suppress(StartupError):
            return claim(memory, held, 24, launch=launch)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(attempt, range(8))).count(24) == 3


@pytest.mark.parametrize("count", [2, 7, 20])
def test_launches_that_start_together_all_fit_whatever_their_caches_would_take(memory, held, count):
    memory = replace(memory, launchers=frozenset(range(count)))
    with ThreadPoolExecutor(count) as pool:
        granted = list(pool.map(partial(claim, memory, held, 4, 38), range(count)))
    assert min(granted) >= 4 and sum(granted) <= 80


def test_launches_in_turn_get_less_and_less_and_each_counts_once(memory, held):
    granted = [claim(memory, held, 2, 8, launch) for launch in range(12)]
    assert granted[:2] == [10, 10] and granted == sorted(granted, reverse=True) and granted[-1] > 2
    assert sum(granted) <= 80
    assert [claim(memory, held, 2, 8, launch) for launch in range(12)] == granted  # their further shards


@pytest.mark.stress
def test_default_launches_share_a_small_machine_whoever_holds_the_temporary_folder(tmp_path, run_dir, held):
    """Alone, each would take half of what is left. A cache takes memory only as it fills, so the limit can be faked."""
    wide = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256, "max_position_embeddings": 2**20}
    model, limit = write_checkpoint(tmp_path / "model", vocab_size=300, **wide), 4 * GIB
    (tmp_path / "cgroup/memory").mkdir(parents=True)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / "cgroup" / name).write_text(str(limit))
    held.callback(os.close, folder := os.open(run_dir, os.O_RDONLY))
    fcntl.flock(folder, fcntl.LOCK_EX)
    launcher = (*with_mounts(f"mount --bind {tmp_path}/cgroup /sys/fs/cgroup"), LAUNCHER)
    server = partial(Server, model, "--threads", 1, env={"TMPDIR": run_dir}, launcher=launcher)

    with started(server(), server(), server()) as servers:
        answers = [answer(each.wait_until_ready()) for each in servers]
        assert answers == answers[:1] * 3
        plans = [re.search(r"whole launch +([\d.]+) ([MG])iB", each.log()).groups() for each in servers]
        assert sum(float(size) * {"M": 2**20, "G": GIB}[unit] for size, unit in plans) <= limit
        for each in servers:
            assert f"{each.get('/info').json()['max_batch_total_tokens']:,} tokens instead of" in each.log()
        refusal = failure(server("--memory-limit", "3GiB", "--max-batch-total-tokens", 2**30))
        assert f"(pid {servers[0].process.pid}) holds" in refusal and "--memory-limit" in refusal
