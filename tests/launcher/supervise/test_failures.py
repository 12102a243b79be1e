"""Dead and stuck children, and restarts."""

import asyncio
import os
import shutil
import signal
import socket

import pytest

from lockstep.launcher.supervise import child
from lockstep.launcher.supervise.process import Process
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import (
    answer,
    endless_stream,
    hold_while_loading,
    instances,
    light_server,
    port_of,
    started,
    the_error,
)
from tests.support.server import is_running, wait_until


def test_a_rank_killed_mid_stream_is_named_and_ends_the_launch(small_model):
    with light_server(small_model, "--num-shard", 2) as server:
        frames, pids = endless_stream(server), server.pids()
        os.kill(server.shard_pids()[1], signal.SIGKILL)
        assert list(frames)[-1]["error_type"] == "generation"
        assert server.wait() == 1
    assert "Shard 1 crashed: rank 1 was killed by SIGKILL" in the_error(server.log())
    assert not any(map(is_running, pids))


def test_a_stopped_rank_is_named_at_the_step_deadline(small_model):
    with light_server(small_model, "--num-shard", 2, "--step-timeout", 3) as server:
        frames, pids = endless_stream(server), server.pids()
        os.kill(server.shard_pids()[1], signal.SIGSTOP)
        assert list(frames)[-1]["error_type"] == "generation"
        assert server.wait() == 1
    assert "rank 1" in the_error(server.log())
    assert not any(map(is_running, pids))


def test_a_rank_stopped_while_loading_is_named_at_the_start_up_deadline(small_model):
    with started(light_server(small_model, "--num-shard", 2, "--startup-timeout", 4)) as (server,):
        stopped = hold_while_loading(server, 2)
        assert server.wait() == 1
    assert "not ready within 4 s: rank 1 is stopped" in the_error(server.log())
    assert "Connected" not in server.log() and not is_running(stopped)


def test_a_dead_router_ends_the_launch(small_model):
    with light_server(small_model) as server:
        pids = server.pids()
        os.kill(server.router_pid(), signal.SIGKILL)
        assert server.wait() == 1
    assert "Webserver Crashed" in the_error(server.log())
    assert not any(map(is_running, pids))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port_of(server)))


def test_an_idle_replica_that_dies_is_restarted_with_back_off(small_model):
    with light_server(small_model, "--num-replicas", 2) as server:
        expected, (survivor, victim) = answer(server), server.shard_pids()
        os.kill(victim, signal.SIGKILL)
        assert "rank 0 of replica 1 was killed" in server.wait_for_log("Shard 0 crashed")
        server.wait_for_log("Restarting replica 1 in 0.5 s")
        (second,) = wait_until(lambda: set(server.shard_pids(1)) - {victim}, "the restart")
        os.kill(second, signal.SIGSTOP)
        assert instances()[server.process.pid]["state"] == "degraded (1 of 2 replicas)"
        assert answer(server) == expected
        os.kill(second, signal.SIGKILL)
        server.wait_for_log("Restarting replica 1 in 1 s")
        server.wait_for_log("Replica 1 is back")
        os.kill(survivor, signal.SIGKILL)
        assert answer(server) == expected
        assert server.stop() == 0


def test_a_replica_comes_back_after_the_run_directory_was_deleted(small_model, other_model, short_folder):
    flags = ("--num-replicas", 2, "--shard-uds-path", short_folder / "gone/r", "--weights-cache-override", small_model)
    with light_server(other_model, *flags) as server:
        expected, (first, second) = answer(server), server.shard_pids()
        shutil.rmtree(short_folder / "gone")
        os.kill(second, signal.SIGKILL)
        server.wait_for_log("Replica 1 is back")
        listed = instances()[server.process.pid]
        assert (listed["model"], listed["url"]) == (str(other_model), server.url)
        assert listed["fingerprint"] == server.get("/info").json()["system_fingerprint"]
        assert next((short_folder / "gone").iterdir()).stat().st_mode & 0o777 == 0o700
        os.kill(first, signal.SIGKILL)
        assert answer(server) == expected
        assert server.stop() == 0
    assert not list((short_folder / "gone").iterdir())


def test_a_job_that_is_stuck_and_cannot_be_killed_is_given_up(monkeypatch):
    monkeypatch.setattr(child, "KILL_GRACE_S", 0.1)
    process = Process("lockstep.launcher.hub.download")  # it waits for settings that never come
    monkeypatch.setattr(process, "kill", lambda: None)
    with process.popen, pytest.raises(StartupError, match=r"the job did not answer within 0\.1 s"):
        try:
            asyncio.run(child.Child(process).result("the job", 0.1))
        finally:
            process.popen.kill()
