"""Signals, dead and stuck children, and restarts."""

import asyncio
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from lockstep.launcher.supervise import child
from lockstep.launcher.supervise.process import Process
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import (
    answer,
    assert_all_end,
    endless_stream,
    instances,
    light_server,
    port_of,
    started,
    the_error,
)
from tests.support.server import is_running, wait_until


def hold_while_loading(server, count):
    """Stops the last shard, which has over a second of importing ahead of it when it appears."""
    shards = wait_until(lambda: len(pids := server.shard_pids()) == count and pids, "the shards")
    os.kill(shards[-1], signal.SIGSTOP)
    return shards[-1]


def signal_launcher(server, number):
    server.process.send_signal(number)


def signal_group(server, number):
    os.killpg(server.process.pid, number)


def signal_every_process(server, number):
    for pid in server.pids():
        os.kill(pid, number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (signal_launcher, signal.SIGTERM),
        (signal_group, signal.SIGINT),
        (signal_every_process, signal.SIGTERM),
        (signal_every_process, signal.SIGHUP),
    ],
)
def test_a_stop_signal_refuses_new_work_finishes_the_stream_and_exits_0(small_model, short_folder, send, number):
    with light_server(small_model, "--shard-uds-path", short_folder / "r") as server, ThreadPoolExecutor() as pool:
        pids, (shard,) = server.pids(), server.shard_pids()
        os.kill(shard, signal.SIGSTOP)  # so that the stream is certainly still running
        try:
            stream = pool.submit(lambda: list(server.stream("Go", max_new_tokens=200)))
            wait_until(lambda: server.metric("tgi_batch_current_size") == 1, "the request to run")
            send(server, number)
            wait_until(lambda: server.get("/health").status_code == 503, "the drain")
            assert server.post("/generate", {"inputs": "Too late"}).status_code == 503
        finally:
            os.kill(shard, signal.SIGCONT)
        assert stream.result()[-1]["details"]["generated_tokens"] == 200
        assert server.wait() == 0
    assert not any(map(is_running, pids)) and not list(short_folder.glob("r-*"))
    assert "ERROR" not in server.log()


def test_the_drain_has_a_deadline(small_model):
    with light_server(small_model, "-g", 0.2) as server:
        frames = endless_stream(server)
        server.process.terminate()
        assert "error" in list(frames)[-1]
        assert server.wait() == 0


def test_a_second_ctrl_c_cuts_the_drain_short(small_model):
    with light_server(small_model, "-g", 10_000) as server:
        pids, (shard,) = server.pids(), server.shard_pids()
        frames = endless_stream(server)
        os.kill(shard, signal.SIGSTOP)
        wait_until(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll() is not None, "the exit")
        assert server.wait() == 0
        frames.close()
    assert "Traceback" not in server.log()
    assert_all_end(pids)


def test_sigterm_while_loading_exits_0(small_model):
    with started(light_server(small_model)) as (server,):
        hold_while_loading(server, 1)
        server.wait_for_log("Starting Webserver")
        pids = server.pids()
        assert server.stop() == 0
    assert_all_end(pids)


def test_sigkill_leaves_no_child_and_the_port_and_run_directory_are_taken_over(small_model, short_folder):
    prefix = ("--shard-uds-path", short_folder / "k")
    bystander = short_folder / "k-0123456789ab"  # named like a run directory, but without its lock
    bystander.mkdir()
    with light_server(small_model, *prefix) as first, requests.Session() as client:
        client.get(first.url + "/health")  # a connection that outlives the server must not block its port
        frames, pids = endless_stream(first), first.pids()
        (stale,) = set(short_folder.glob("k-*")) - {bystander}
        assert stale.stat().st_mode & 0o777 == 0o700
        os.kill(first.shard_pids()[0], signal.SIGSTOP)
        first.kill()
        same = (*prefix, "--port", port_of(first))
        with started(light_server(small_model, *same)) as (loading,):
            hold_while_loading(loading, 1)
            loading.wait_for_log("Starting Webserver")
            pids += wait_until(lambda: len(found := loading.pids()) == 3 and found, "its children")
        with light_server(small_model, *same) as third:
            assert third.url == first.url and answer(third)
            assert not stale.exists() and len(list(short_folder.glob("k-*"))) == 2
        frames.close()
    assert_all_end(pids)
    assert list(short_folder.glob("k-*")) == [bystander]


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
