"""Start-up holds the CPU's kernels to the portable build's bits. The broken builds are real ones with bytes changed."""

import re
import struct

import pytest

from lockstep.kernels.cpu import library
from lockstep.kernels.cpu.ops import CpuOps, available_isas
from lockstep.kernels.testing.builds import require_portable_bits
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.devices.cpu import choose_isa
from tests.launcher.helpers import light_server, with_mounts
from tests.support.checkpoints import write_checkpoint
from tests.support.server import LAUNCHER

ISAS = available_isas()
BUILT = library.FOLDER
LOG2_E, NEARLY_LOG2_E = re.escape(struct.pack("<f", 1.4426950408889634)), struct.pack("<f", 1.4375)
# An EVEX prefix for the opcodes after 66 0F 38, on 512 bits
EVEX = rb"(?s)(\x62[\x02\x12\x22\x32\x42\x52\x62\x72\x82\x92\xa2\xb2\xc2\xd2\xe2\xf2][\x05-\x7d][\x40\x48])"

pytestmark = pytest.mark.skipif(ISAS == ["portable"], reason="this CPU has only the portable build")


def broken(isa, pattern=LOG2_E, replacement=NEARLY_LOG2_E):
    """By default, the exponential reduces its argument a little otherwise, and is wrong in its last bits."""
    code, count = re.subn(pattern, replacement, (BUILT / f"lib{isa}.so").read_bytes())
    assert count
    return code


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(**builds):
        for isa in ISAS:
            (tmp_path / f"lib{isa}.so").write_bytes(builds.get(isa) or (BUILT / f"lib{isa}.so").read_bytes())
        monkeypatch.setattr(library, "FOLDER", tmp_path)

    return install


@pytest.mark.parametrize("isa", ISAS)
def test_every_build_passes(isa):
    assert choose_isa(isa) == isa


def test_the_cases_reach_every_op(monkeypatch):
    called, call = set(), CpuOps.call
    monkeypatch.setattr(CpuOps, "call", lambda ops, op, *values: called.add(op) or call(ops, op, *values))
    require_portable_bits(ISAS[0])
    assert called == set(library.Runtime("portable", 1, 0).op_numbers)


def test_the_portable_build_is_the_last_resort_and_a_broken_one_that_was_asked_for_is_refused(install, caplog):
    install(**{isa: broken(isa) for isa in ISAS[:-1]})
    assert choose_isa(None) == "portable"
    assert re.findall(r"the (\w+) kernels failed", caplog.text) == ISAS[:-1]
    with pytest.raises(StartupError, match=f"the {ISAS[0]} kernels failed their self-test.*leave out --cpu-isa"):
        choose_isa(ISAS[0])


@pytest.mark.skipif("avx512vnni" not in ISAS, reason="this CPU has no AVX-512 VNNI")
@pytest.mark.parametrize(("opcode", "other"), [(b"\x50", b"\x52"), (b"\x52", b"\x50")], ids=["vpdpbusd", "vpdpwssd"])
def test_a_wrong_dot_product_instruction_is_found(install, caplog, opcode, other):
    install(avx512vnni=broken("avx512vnni", EVEX + opcode, rb"\g<1>" + other))
    assert choose_isa(None) == "avx512"
    assert "using them for a matmul changed the result" in caplog.text


def test_a_launch_serves_with_the_next_build(tmp_path):
    (tmp_path / "broken.so").write_bytes(broken(ISAS[0]))
    launcher = (*with_mounts(f"mount --bind {tmp_path}/broken.so {BUILT}/lib{ISAS[0]}.so"), LAUNCHER)
    with light_server(write_checkpoint(tmp_path / "model", vocab_size=300), launcher=launcher) as server:
        assert f"the {ISAS[0]} kernels failed" in server.log() and f"on cpu ({ISAS[1]})" in server.log()
