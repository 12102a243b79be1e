"""Every kernel that real launches need, compiled for GPUs that are not here."""

from importlib.metadata import version
from itertools import cycle

import pytest

from benchmarks.shapes import LLAMA_8B
from lockstep.kernels.blocks import BlockType
from tests.support.workers import worker

pytestmark = pytest.mark.triton

# The most that one block may ask for, from the CUDA programming guide.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
INSTRUCTIONS = {90: "wgmma", 100: "tcgen05.mma.cta_group::1.kind::f16"}


def compiled(function, *arguments, **options):
    with worker() as submit:
        return submit(f"tests.support.cross_compile:{function}", *arguments, **options).result()


def test_fits_shared_memory(target, compilations, record_property):
    binaries = compilations[target].result()
    assert not [binary for binary in binaries if binary.shared_bytes > 1024 * SHARED_KIB[target[1]]]
    spills = {f"{binary.kernel} {binary.tile} {binary.spilled_bytes}" for binary in binaries if binary.spilled_bytes}
    record_property("spills", f"sm_{target[1]}, {target[0]}: {', '.join(sorted(spills)) or 'none'}")


def test_every_matmul_tile_sums_with_one_16_bit_instruction(target, compilations):
    binaries = [binary for binary in compilations[target].result() if binary.kernel == "matmul"]
    (instructions,) = {binary.matrix_instructions for binary in binaries}
    (instruction,) = instructions
    assert instruction.startswith(INSTRUCTIONS.get(target[1], "mma.sync.aligned.m16n8k16"))
    assert any(kind in instruction for kind in (".bf16.bf16", ".f16.f16", "kind::f16"))


def test_warm_up_compiles_all_that_any_step_needs(target, compilations):
    binaries = compilations[target].result()
    assert not [binary for binary in binaries if binary.after_warm_up]
    assert sum(binary.kernel in ("attend", "attend_latent") for binary in binaries) == 1
    assert len(binaries) <= 48


def test_no_register_is_written_while_a_wgmma_reads_it(target, compilations):
    assert not [binary for binary in compilations[target].result() if binary.hazards]


def test_every_kernel_waits_for_its_predecessor_where_it_may_start_early(target, compilations):
    assert {binary.waits for binary in compilations[target].result()} == {target[1] >= 90}


@pytest.mark.parametrize("architecture", [89, 90] if version("triton").startswith("3.6.") else [89, 90, 100])
@pytest.mark.parametrize(("kind", "attention", "count"), [("encoder", "attend_both_ways", 3), ("image", "attend", 1)])
def test_the_ops_of_encoders_and_images_compile_once_and_fit(kind, attention, count, architecture, compile_cache):
    binaries = compiled(f"compile_{kind}_ops", architecture, compile_cache)
    assert not [binary for binary in binaries if binary.after_warm_up or binary.hazards]
    assert max(binary.shared_bytes for binary in binaries) <= 1024 * SHARED_KIB[architecture]
    assert {binary.waits for binary in binaries} == {architecture >= 90}
    attentions = [binary for binary in binaries if binary.kernel == attention]
    assert len(attentions) == count
    assert all(binary.matrix_instructions for binary in attentions)


@pytest.mark.parametrize("architecture", [89, 90])
def test_block_types_compile_and_fit(architecture, compile_cache):
    """On sm_90 every type takes a tile in turn. sm_89 takes its largest, with the type that fills it most."""
    chosen = [(BlockType.Q6_K, 4096)]
    if architecture == 90:
        chosen = list(zip(BlockType, cycle([1, 32, 64, 256, 4096])))
    binaries = compiled("compile_block_ops", architecture, compile_cache, chosen)
    assert not [binary for binary in binaries if binary.hazards or binary.spilled_bytes]
    assert max(binary.shared_bytes for binary in binaries) <= 1024 * SHARED_KIB[architecture]
    assert {binary.waits for binary in binaries} == {architecture >= 90}
    matmuls = [binary for binary in binaries if binary.kernel == "matmul"]
    assert len(matmuls) == len(chosen)
    ((instruction,),) = {binary.matrix_instructions for binary in matmuls}
    assert instruction.startswith(INSTRUCTIONS.get(architecture, "mma.sync.aligned.m16n8k16"))
    if architecture == 90:
        assert not [binary for binary in matmuls if binary.stages_operand]


@pytest.mark.parametrize("quantize", ["fp8", "int8"])
def test_without_its_wait_a_quantized_matmul_races(tmp_path, quantize):
    """Triton 3.9 adds the wait itself."""
    binaries = compiled("compile_unmended", tmp_path, LLAMA_8B, quantize=quantize)
    racing = {binary.kernel for binary in binaries if binary.hazards}
    assert racing == (set() if version("triton").startswith("3.9.") else {"matmul"})


def test_a_layer_takes_eight_launches(compile_cache):
    mlp = ["add_norm", "matmul", "matmul"]
    expected = ["attend", "matmul", *mlp, "add_norm", "matmul", "rope_and_store"]
    assert compiled("layer_launches", compile_cache, LLAMA_8B) == expected


def test_a_moved_cache_compiles_nothing(tmp_path):
    first = compiled("compile_model", 89, tmp_path / "first", LLAMA_8B, step_tokens=1)
    assert not any(binary.from_cache for binary in first)
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert all(binary.from_cache for binary in compiled("compile_model", 89, moved, LLAMA_8B, step_tokens=1))
