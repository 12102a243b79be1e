"""Launches side by side: ports, run directories, and what listens."""

import json
import os
import re
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from lockstep.launcher.host import placement, ports
from lockstep.launcher.host.instance import Instance, running
from lockstep.launcher.host.machine import Cpus
from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import (
    answer,
    assert_all_end,
    failure,
    instances,
    light_server,
    listening,
    port_of,
    run,
    started,
    with_mounts,
)
from tests.support.server import LAUNCHER, Server, wait_until


def launch_together(models, count):
    """No flag differs but the model, so all share the default socket prefix, master port and cores."""
    with started(*(Server(models[index % 2], "--max-batch-total-tokens", 1024) for index in range(count))) as servers:
        answers = [answer(server.wait_until_ready()) for server in servers]
        assert answers[0] != answers[1] and answers == [answers[index % 2] for index in range(count)]
        listed = instances()
        assert [(listed[s.process.pid]["url"], listed[s.process.pid]["model"]) for s in servers] == [
            (server.url, str(models[index % 2])) for index, server in enumerate(servers)
        ]
        pinned = [
            core for s in servers for line in re.findall(r"pinned to cores (.*)", s.log()) for core in line.split(",")
        ]
        assert len(pinned) == len(set(pinned))

        victim, *others = servers
        pids = victim.pids()
        victim.kill()
        assert_all_end(pids)
        assert [answer(server) for server in others] == answers[1:]
        table = run("lockstep", "ps").stdout
        assert f"{victim.url} " not in table
        assert re.search(rf" {re.escape(others[0].url)} +1 +1 +serving +\S+$", table, re.MULTILINE)
        assert [server.stop() for server in others] == [0] * len(others)
    return answers[:2]


def test_launches_started_together_each_serve_their_own_model(small_model, other_model):
    launch_together((small_model, other_model), 3)


@pytest.mark.soak
def test_three_rounds_of_eight_launches(small_model, other_model):
    rounds = [launch_together((small_model, other_model), 8) for _ in range(3)]
    assert rounds == rounds[:1] * 3


def test_a_taken_port_fails_before_loading(small_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = light_server(small_model, "--grpc-port", port := taken.getsockname()[1])
        assert re.search(f"port {port} is already in use .* --grpc-port", failure(server))
    assert "weights" not in server.log()


def test_a_socket_that_is_served_fails_before_loading(small_model, short_folder):
    with socket.create_server(str(short_folder / "s"), family=socket.AF_UNIX):
        server = light_server(small_model, "--grpc-uds", short_folder / "s")
        assert "choose another --grpc-uds" in failure(server)
    assert "weights" not in server.log()


def test_a_port_is_held_but_closed_while_its_launch_loads(small_model):
    free = ports.reserve("127.0.0.1", 0, "--port")
    free.claim.close()  # the bound socket keeps the kernel from giving the number to anyone else meanwhile
    with free.bound, started(light_server(small_model, "--port", free.port)) as (first,):
        (shard,) = wait_until(first.shard_pids, "the shard")
        os.kill(shard, signal.SIGSTOP)
        first.wait_for_log("Starting Webserver")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", free.port))
        assert "already in use" in failure(light_server(small_model, "--port", free.port))
        os.kill(shard, signal.SIGCONT)
        assert answer(first.wait_until_ready())
        assert first.stop() == 0


def test_one_port_can_be_held_on_two_addresses():
    first = ports.reserve("127.0.0.1", 0, "--port")
    ports.reserve("127.0.0.2", first.port, "--port").close()
    first.close()


def test_only_the_ports_asked_for_are_open(small_model):
    flags = ("--hostname", "localhost", "--num-shard", 2, "--grpc-port", 0, "--prometheus-port", 0)
    with light_server(small_model, *flags) as server:
        assert answer(server)
        metrics_port = int(re.search(r":(\d+)/metrics", server.log())[1])
        assert listening(server.pids()) == {
            ("127.0.0.1", port) for port in (port_of(server), server.grpc_port, metrics_port)
        }


def test_ipv6(small_model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"this machine has no IPv6 loopback: {error}")
    with light_server(small_model, "--hostname", "::1") as server:
        assert server.url.startswith("http://[::1]:") and answer(server)
        assert listening(server.pids()) == {("::1", port_of(server))}


def test_the_longest_socket_prefix_works_with_a_space_in_it_and_little_shared_memory(small_model, short_folder):
    launcher = (*with_mounts("mount -t tmpfs -o size=1m tmpfs /dev/shm"), LAUNCHER)
    prefix = f"{short_folder}/new folder/".ljust(68, "x")
    with light_server(small_model, "--num-shard", 2, "--shard-uds-path", prefix, launcher=launcher) as server:
        assert answer(server)


@pytest.mark.parametrize(
    ("prefix", "message"),
    [("/tmp/" + "x" * 64, "69 bytes, too long"), ("/tmp/50%", "gRPC address"), ("/dev/null/x", "cannot make the run")],
)
def test_a_socket_prefix_that_cannot_work_is_refused_by_name(prefix, message):
    with pytest.raises(StartupError, match=message) as refusal, Instance(prefix, "m", 1, 1):
        pass
    assert "--shard-uds-path" in str(refusal.value)


def test_planted_names_and_records_neither_stop_nor_mislead(short_folder, monkeypatch):
    monkeypatch.setattr(claims, "_PREFIX", f"{short_folder.name}/")  # out of sight of the machine's real launches
    record = {"id": "planted", "pid": os.getpid(), "model": "m", "shards": 1, "replicas": 1}
    paths = {name: short_folder / name / "instance.json" for name in ("fifo", "link", "deep", "types", "foreign")}
    with ExitStack() as held:
        for path in paths.values():
            path.parent.mkdir()
            held.enter_context(claims.claim(f"run:{path.parent}"))
        os.mkfifo(paths["fifo"])
        paths["link"].symlink_to("/dev/zero")
        paths["deep"].write_text("[" * 50_000)
        paths["types"].write_text(json.dumps(record | {"pid": "1"}))
        if os.geteuid() == 0:
            paths["foreign"].write_text(json.dumps(record))
            os.chown(paths["foreign"], 65534, 65534)
        own = held.enter_context(Instance(str(short_folder), "m", 1, 1))
        listed = [each.id for each in running()]
        assert own.id in listed and "planted" not in listed

        held.enter_context(claims.claim("core/none"))
        assert placement.seat_on_cpus(1, 1, Cpus(((9000,),)), held)[0].cores == (9000,)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
@pytest.mark.parametrize("plant", [Path.mkdir, lambda path: path.symlink_to("/proc")], ids=["folder", "link"])
def test_the_run_directory_stays_out_of_a_folder_that_another_user_put_at_its_prefix(short_folder, plant):
    short_folder.chmod(0o1777)
    plant(prefix := short_folder / "server")
    assert Instance(str(prefix), "m", 1, 1).directory.parent == prefix
    os.lchown(prefix, 65534, 65534)
    with Instance(str(prefix), "m", 1, 1) as instance:
        assert instance.directory.parent == short_folder
