"""Stopping a launch by a signal."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.launcher.helpers import (
    answer,
    assert_all_end,
    endless_stream,
    hold_while_loading,
    light_server,
    port_of,
    started,
)
from tests.support.server import is_running, wait_until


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
