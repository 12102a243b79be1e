"""What --hostname opens. Each launch has a network and a list of names of its own, with no name server."""

from pathlib import Path

import pytest

from tests.launcher.helpers import failure, light_server, port_of, run, with_mounts
from tests.support.server import LAUNCHER

WILDCARD_BESIDE_LOOPBACK = """
from lockstep.launcher.host import ports
held = ports.reserve("127.0.0.1", 0, "--port")
ports.reserve("0.0.0.0", held.port, "--port")
"""


@pytest.fixture
def apart(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.7 near\n192.0.2.1 outward\n192.0.2.2 elsewhere\n0.0.0.0 blocked\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    mounts = [f"mount --bind {tmp_path}/{name} /etc/{name}" for name in ("hosts", "nsswitch.conf")]
    return with_mounts(" && ".join([*mounts, "ip link set lo up", "ip address add 192.0.2.1/32 dev lo"]), "--net")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mistyped", "cannot resolve --hostname 'mistyped'"),
        ("a..b", "cannot resolve --hostname 'a..b'"),
        ("blocked", "'blocked' resolves to 0.0.0.0"),
        ("0", "'0' resolves to 0.0.0.0"),
        ("elsewhere", "--hostname must be an address of this machine"),
    ],
)
def test_a_name_that_is_no_address_of_this_machine_is_refused(small_model, apart, name, message):
    assert message in failure(light_server(small_model, "--hostname", name, launcher=(*apart, LAUNCHER)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hostname", "0.0.0.0"], "set --api-key"),
        (["--hostname", "::"], "set --api-key"),
        (["--hostname", "outward"], "anyone who reaches 192.0.2.1"),
        (["--hostname", "outward", "--api-key", "k"], "absent"),
        (["--hostname", "near"], "absent"),
    ],
)
def test_updates_beyond_loopback_need_a_key_before_the_model_is_looked_for(tmp_path, apart, flags, message):
    server = light_server(tmp_path / "absent", "--update-dir", tmp_path, *flags, launcher=(*apart, LAUNCHER))
    assert message in failure(server)


def test_a_name_opens_its_own_address_alone(small_model, apart):
    with light_server(small_model, "--hostname", "outward", launcher=(*apart, LAUNCHER)) as server:
        sockets = [line.split() for line in Path(f"/proc/{server.process.pid}/net/tcp").read_text().splitlines()]
        assert [each[1] for each in sockets if each[3] == "0A"] == [f"010200C0:{port_of(server):04X}"]  # listening


def test_every_interface_cannot_be_reserved_beside_one(apart):
    assert "already in use" in run("python", "-Pc", WILDCARD_BESIDE_LOOPBACK, prefix=apart).stdout
