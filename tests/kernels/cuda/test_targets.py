"""Every kernel that real launches need, compiled for cards that are not here."""

import pytest

from benchmarks.gpu_check.shapes import LLAMA_8B
from tests.support.workers import worker

pytestmark = pytest.mark.triton

# The most that one block may ask for, from the CUDA programming guide.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
INSTRUCTIONS = {80: "mma.sync.aligned.m16n8k16", 89: "mma.sync.aligned.m16n8k16", 90: "wgmma"}


def test_fits_shared_memory(target, compilations, record_property):
    binaries = compilations[target].result()
    assert not [binary for binary in binaries if binary.shared_bytes > SHARED_BYTES[target[1]]]
    spills = {f"{binary.kernel} {binary.tile} {binary.spilled_bytes}" for binary in binaries if binary.spilled_bytes}
    record_property("spills", f"sm_{target[1]}, {target[0]}: {', '.join(sorted(spills)) or 'none'}")


def test_every_tile_sums_with_one_16_bit_instruction(target, compilations):
    binaries = [binary for binary in compilations[target].result() if binary.kernel in ("matmul", "attend")]
    assert {binary.tile for binary in binaries if binary.kernel == "matmul"} == {"16x64", "64x64", "128x128"}
    (instructions,) = {binary.matrix_instructions for binary in binaries}
    (instruction,) = instructions
    assert instruction.startswith(INSTRUCTIONS[target[1]])
    assert ".bf16.bf16" in instruction or ".f16.f16" in instruction


def test_one_step_compiles_all_that_any_step_needs(target, compilations):
    binaries = compilations[target].result()
    assert not [binary for binary in binaries if binary.after_warm_up]
    assert [binary.kernel for binary in binaries].count("attend") == 1
    assert len(binaries) <= 28


def test_the_hungriest_shapes_fit_and_a_moved_cache_compiles_nothing(tmp_path):
    """The largest heads and small scale blocks, on the card with the least shared memory."""
    config = {
        **LLAMA_8B,
        "head_dim": 256,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    }

    def launch(cache):
        with worker() as submit:
            return submit("tests.support.cross_compile:compile_model", 89, cache, config).result()

    binaries = launch(tmp_path / "first")
    assert not [binary for binary in binaries if binary.shared_bytes > SHARED_BYTES[89] or binary.from_cache]
    assert all(binary.from_cache for binary in launch((tmp_path / "first").rename(tmp_path / "second")))
