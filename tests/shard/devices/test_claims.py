import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.devices.claims import Claim, claim_card, claim_host
from lockstep.shard.devices.cpu import claim_memory, memory_bytes
from tests.shard.harness import settings_for
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server

GIB = 2**30
HOLDER = """
import sys, pathlib
from lockstep.shard.devices.claims import Claim, claim_card
held = claim_card(pathlib.Path(sys.argv[1]), "one", "cuda:0", 80 << 30, Claim("first", "org/model", 77, 48 << 30))
print(flush=True)
input()
"""


def claim(folder, gib, uuid="one"):
    return claim_card(folder, uuid, "cuda:0", 80 * GIB, Claim("other", "model", 1, gib * GIB))


def test_a_launch_that_cannot_fit_names_the_holder_whose_claim_dies_with_it(tmp_path):
    command = [sys.executable, "-P", "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(StartupError) as refusal:
            claim(tmp_path, 33)
        assert "launch first of org/model (pid 77) holds 48.00 GiB" in str(refusal.value)
        assert str(refusal.value).endswith("CUDA_VISIBLE_DEVICES, or pass --cuda-memory-fraction 0.4")
        claim(tmp_path, 32).close()
        claim(tmp_path, 80, uuid="another").close()
        holder.kill()
    with claim(tmp_path, 80):
        assert len(list(tmp_path.glob("one.*"))) == 1


def test_of_launches_that_start_together_exactly_those_that_fit_get_the_card(tmp_path):
    def attempt(_):
        with suppress(StartupError):
            return claim(tmp_path / "new", 24)

    with ThreadPoolExecutor(8) as pool:
        held = [file for file in pool.map(attempt, range(8)) if file]
    assert len(held) == 3
    for file in held:
        file.close()


def test_strays_in_the_folder_hold_nothing_and_links_are_not_followed(tmp_path):
    (tmp_path / "kept").write_text("not a claim")
    (tmp_path / "one.link").symlink_to(tmp_path / "kept")
    (tmp_path / "one.text").write_text("{")
    (tmp_path / "one.folder").mkdir()
    claim(tmp_path, 80).close()
    assert (tmp_path / "kept").read_text() == "not a claim"


def test_a_launch_counts_once_on_a_host_and_growth_only_warns(tmp_path, caplog):
    def claim(launch, gib, growth=0):
        return claim_host(tmp_path, "host", "the machine", 24 * GIB, Claim(launch, "model", 1, gib * GIB, growth * GIB))

    with claim("a", 14, 6), claim("a", 14, 6), claim("b", 4):
        assert not caplog.text
        with claim("c", 1, 2), claim("c", 1, 2):
            assert caplog.text.count("would take 27.00 GiB, and the machine has 24.00 GiB") == 1
        with pytest.raises(StartupError, match=r"launch a .* holds 14.00 GiB.*pass --memory-limit 6144MiB"):
            claim("d", 7)


def test_cpu_launches_that_cannot_share_the_machine_are_refused_by_name(tmp_path, run_dir):
    """The plan is filled by a cache that takes memory only as it is used. TMPDIR keeps other tests' launches apart."""
    wide = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 256}
    model = write_checkpoint(tmp_path, vocab_size=300, **wide)
    greedy = ("--memory-limit", f"{memory_bytes() * 6 // 10 >> 20}MiB", "--max-batch-total-tokens", 2**30)
    with Server(model, *greedy, env={"TMPDIR": run_dir}) as first:
        second = Server(model, *greedy, env={"TMPDIR": run_dir}).start()
        assert second.wait() == 1
        assert f"(pid {first.process.pid}) holds" in second.log() and "--memory-limit" in second.log()
        with Server(model, env={"TMPDIR": run_dir}) as modest:
            assert modest.get("/health").ok


def test_a_cpu_launch_with_nowhere_to_claim_warns_and_goes_on(tmp_path, monkeypatch, caplog):
    (tmp_path / "lockstep-memory").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with claim_memory(settings_for("model"), GIB, 0):
        assert "cannot claim its memory" in caplog.text and "set TMPDIR" in caplog.text
