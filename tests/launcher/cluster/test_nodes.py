"""Two nodes, each in a network namespace of its own, joined by a veth pair."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess

import pytest

from tests.launcher.helpers import (
    answer,
    assert_all_end,
    endless_stream,
    failure,
    light_server,
    listening,
    port_of,
    started,
    the_error,
)
from tests.support.server import TIMEOUT_S, wait_until

ADDRESSES = ("192.0.2.1", "192.0.2.2")
CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)


def current_namespace():
    return open("/proc/thread-self/ns/net", "rb")


@contextlib.contextmanager
def inside(namespace):
    """Moves this thread, and so the sockets and processes that it makes, into the namespace."""
    with current_namespace() as home:
        assert LIBC.setns(namespace.fileno(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert LIBC.setns(home.fileno(), CLONE_NEWNET) == 0


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Runs the test on the first host. The namespaces have no names, so they end with their last user."""
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    with contextlib.ExitStack() as stack:
        home, made = stack.enter_context(current_namespace()), []
        for _ in ADDRESSES:
            if LIBC.unshare(CLONE_NEWNET):
                pytest.skip(f"cannot make a network namespace here: {os.strerror(ctypes.get_errno())}")
            made.append(stack.enter_context(current_namespace()))
            assert LIBC.setns(home.fileno(), CLONE_NEWNET) == 0
        stack.enter_context(inside(made[0]))
        try:
            ip(
                "link",
                "add",
                "wire0",
                "type",
                "veth",
                "peer",
                "name",
                "wire1",
                "netns",
                f"/proc/{os.getpid()}/fd/{made[1].fileno()}",
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a veth pair here: {error.stderr}")
        for index, namespace in enumerate(made):
            with inside(namespace):
                ip("address", "add", f"{ADDRESSES[index]}/24", "dev", f"wire{index}")
                ip("link", "set", f"wire{index}", "up")
                ip("link", "set", "lo", "up")
        yield made


def node(hosts, rank, model, *flags, secret="correct horse"):
    flags = ("--nnodes", 2, "--node-rank", rank, "--master-addr", ADDRESSES[0], *flags)
    with inside(hosts[rank]):
        return light_server(model, *flags, env={"LOCKSTEP_SECRET": secret}).start()


@pytest.mark.stress
def test_two_nodes_give_the_bits_of_one_and_admit_no_stranger(hosts, small_model, other_model, tmp_path):
    with light_server(small_model) as alone:
        expected = answer(alone)
    copy = shutil.copytree(small_model, tmp_path / "elsewhere")
    (tmp_path / "secret").write_text("correct horse\r\n")
    flags = ("--num-shard", 3)

    with started(node(hosts, 0, small_model, *flags)) as (leader,):
        leader.wait_for_log("Waiting for 1 more node")
        with socket.create_connection((ADDRESSES[0], 29500), TIMEOUT_S) as probe:
            probe.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert "secret is not node 0's" in failure(node(hosts, 1, copy, *flags, secret="wrong"))
        assert "its model (by config and weights) is" in failure(node(hosts, 1, other_model, *flags))
        assert "its --quantize is fp8, but node 0's is unset" in failure(
            node(hosts, 1, copy, *flags, "--quantize", "fp8")
        )

        with started(node(hosts, 1, copy, *flags, "--secret-file", tmp_path / "secret", secret=None)) as (worker,):
            assert answer(leader.wait_until_ready()) == expected
            assert (len(leader.shard_pids()), len(worker.shard_pids()), worker.router_pid()) == (2, 1, None)
            assert {host for host, _ in listening(leader.pids()) - {("127.0.0.1", port_of(leader))}} == {ADDRESSES[0]}
            with inside(hosts[1]):
                assert {host for host, _ in listening(worker.pids())} == {ADDRESSES[1]}
            assert "has joined already" in failure(node(hosts, 1, copy, *flags))

            pids = leader.pids() + worker.pids()
            worker.process.terminate()  # the only replica needs that node, so the whole launch drains
            assert (worker.wait(), leader.wait()) == (0, 0)
    assert_all_end(pids)
    assert "correct horse" not in leader.log() + worker.log() and "Traceback" not in leader.log()


def test_a_rank_that_dies_on_another_node_is_named_and_ends_both(hosts, small_model):
    with started(node(hosts, 1, small_model), node(hosts, 0, small_model)) as (worker, leader):
        frames = endless_stream(leader.wait_until_ready())
        os.kill(worker.shard_pids()[0], signal.SIGKILL)
        assert "error" in list(frames)[-1]
        assert (leader.wait(), worker.wait()) == (1, 1)
    assert "rank 1 on node 1 was killed" in the_error(worker.log())


def test_a_node_that_is_lost_can_join_again(hosts, small_model):
    flags = ("--num-replicas", 2)
    with started(node(hosts, 0, small_model, *flags), node(hosts, 1, small_model, *flags)) as (leader, worker):
        expected, pids = answer(leader.wait_until_ready()), worker.pids()
        worker.kill()
        assert_all_end(pids)
        leader.wait_for_log("Restarting replica 1")
        assert answer(leader) == expected
        with started(node(hosts, 1, small_model, *flags)) as (successor,):
            leader.wait_for_log("Replica 1 is back")
            (local,) = leader.shard_pids()
            os.kill(local, signal.SIGKILL)
            os.kill(wait_until(lambda: set(leader.shard_pids()) - {local}, "the restart").pop(), signal.SIGSTOP)
            assert answer(leader) == expected  # from the other node, the only one left
            leader.kill()
            assert successor.wait() == 1 and "connection to node 0 is lost" in the_error(successor.log())


def test_several_nodes_need_a_secret_and_wait_only_until_the_deadline(hosts, small_model):
    assert "LOCKSTEP_SECRET" in failure(node(hosts, 0, small_model, secret=None))
    assert "node 1 has not joined" in failure(node(hosts, 0, small_model, "--startup-timeout", 0.2))
    assert "node 0 did not answer" in failure(node(hosts, 1, small_model, "--startup-timeout", 0.2))
