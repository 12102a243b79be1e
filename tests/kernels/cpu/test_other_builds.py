"""The kernel cases on builds that run in a process of their own: NEON under qemu, modelled x86, and the sanitizers."""

import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps, available_isas
from lockstep.kernels.testing.catalogue import EXTENT, all_cases
from lockstep.kernels.testing.rig import require_same_bits
from tests.kernels.cpu.integer_cases import INTEGER_CASES

HERE = Path(__file__).parent
FLAGS = HERE.parents[2] / "kernels/cpu/native/flags"


class DrivenOps(CpuOps):
    def __init__(self, driver, threads):
        super().__init__(threads)
        self.driver = driver

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def _runnable(self, program):
        tensors = [argument for argument in program.arguments if isinstance(argument, torch.Tensor)]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        scratch, *buffers = (torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages.values())

        def send(*numbers):
            self.driver.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

        def run():
            send(len(storages), len(scratch))
            for buffer in buffers:
                send(len(buffer))
                self.driver.stdin.write(buffer)
            send(len(program.arguments))
            self.driver.stdin.write(program.encode())
            for tensor in tensors:
                send(
                    list(storages).index(tensor.untyped_storage().data_ptr()), tensor.storage_offset() * tensor.itemsize
                )
            self.driver.stdin.flush()
            assert self.driver.stdout.readline() == b"\n", "the driver died or refused the call"
            for buffer in buffers:
                assert self.driver.stdout.readinto(buffer) == len(buffer)

        return run


def check_build(folder, compiler, isa, options, runner=()):
    binary, threads = folder / "driver", 3
    flags = [f"@{FLAGS}/common.txt", f"@{FLAGS}/{isa}.txt", *options]
    subprocess.run([compiler, *flags, HERE / "driver.cpp", "-o", binary], check=True)
    with subprocess.Popen([*runner, binary, str(threads)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        native, driven = CpuOps(), DrivenOps(driver, threads)
        native.reserve(EXTENT)
        driven.reserve(EXTENT)
        for case in [*all_cases(), *INTEGER_CASES]:
            expected = case.run(native)
            for name, result in case.run(driven).items():
                require_same_bits(f"{case.name}, {name}: this build", result, expected[name])
    assert driver.returncode == 0


@pytest.mark.arm
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("isa", ["neon", "neondot"])
def test_neon_gives_the_same_bits(tmp_path, isa):
    for program in ("aarch64-linux-gnu-g++", "qemu-aarch64"):
        assert shutil.which(program), f"{program} is missing: apt-get install g++-aarch64-linux-gnu qemu-user"
    check_build(tmp_path, "aarch64-linux-gnu-g++", isa, ["-static", "-Werror"], ["qemu-aarch64"])


@pytest.mark.modelled
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lanes, vnni", [(16, 1), (16, 0), (8, 1)], ids=["avx512vnni", "avx512", "avxvnni"])
def test_wider_x86_tiles_give_the_same_bits(tmp_path, lanes, vnni):
    model = [f'-DLOCKSTEP_SIMD="{HERE}/modelled_simd.h"', f"-DMODELLED_LANES={lanes}", f"-DMODELLED_VNNI={vnni}"]
    check_build(tmp_path, "g++", "avx2", [*model, "-O1", "-Wno-psabi"])


@pytest.mark.sanitize
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, monkeypatch, sanitizers):
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1")
    options = ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    # ThreadSanitizer cannot place its shadow memory under some kernels' address randomization.
    check_build(tmp_path, "g++", available_isas()[0], options, ["setarch", "--addr-no-randomize"])
