"""Opening a card, with stand-ins for torch.cuda. This shows our side of each call, and nothing of a driver's."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock, create_autospec
from uuid import uuid4

import pytest
import torch

from lockstep.kernels.cuda import driver, sizes
from lockstep.kernels.layouts import Extent, Heads, Matrix, WeightFormat
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits
from lockstep.shard.devices.cuda import backend as cuda
from tests.shard.harness import settings_for
from tests.support.checkpoints import write_checkpoint

GIB = 2**30
PLANNED_BYTES = 3 * GIB // 2


@pytest.fixture
def settings(tmp_path):
    model = write_checkpoint(tmp_path / "model", vocab_size=300)
    return settings_for(model, tmp_path, BatchLimits(max_batch_total_tokens=1024), device="cuda:0")


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 * GIB, multi_processor_count=132)
    card.uuid, card.free, card.count, card.driver = uuid4(), 79 * GIB, 1, 13000
    libcuda = SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", card.driver))
    monkeypatch.setattr(driver, "CDLL", {"libcuda.so.1": libcuda}.get)
    driver._driver_overlaps.cache_clear()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, answer in {
        "init": lambda: None,
        "set_device": lambda device: None,
        "graph_pool_handle": lambda: (0, 1),
        "device_count": lambda: card.count,
        "get_device_properties": lambda device: card,
        "mem_get_info": lambda device: (card.free, card.total_memory),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return card


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    import triton

    monkeypatch.setattr(triton.runtime, "driver", Mock())
    monkeypatch.setattr(triton.knobs, "cache", SimpleNamespace(dir=str(tmp_path / "cache")))
    return triton


def test_a_cpu_build_of_torch_is_one_line(settings, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(StartupError, match="CPU build of torch"):
        cuda.footprint(settings, torch.bfloat16)


def test_no_driver_is_one_line(settings, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("Found no NVIDIA driver\nand more")))
    with pytest.raises(StartupError, match=r"\(Found no NVIDIA driver\);.*CUDA 13.0.*driver 580"):
        cuda.footprint(settings, torch.bfloat16)


@pytest.mark.parametrize(("change", "problem"), [({"count": 0}, "sees 0 GPU"), ({"major": 7}, "capability 7.0")])
def test_too_few_or_too_old_cards_are_one_line(settings, card, change, problem):
    vars(card).update(change)
    with pytest.raises(StartupError, match=f"{problem}.*CUDA_VISIBLE_DEVICES"):
        cuda.footprint(settings, torch.bfloat16)


@pytest.mark.triton
def test_a_gpu_is_claimed_and_an_untried_one_says_so(settings, card, compiler, caplog):
    card.total_memory, card.major = 2 * GIB, 8
    device = cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES)
    assert device.backend.startswith("cuda sm_80")
    assert "`make gpu-check` tests it on yours" in caplog.text
    with pytest.raises(StartupError, match=f"pid {os.getpid()}.*CUDA_VISIBLE_DEVICES"):
        cuda.open_device(replace(settings, instance_id="another"), torch.bfloat16, PLANNED_BYTES)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("major", "version", "dependent"), [(9, 12020, False), (9, 0, False), (9, 12030, True), (8, 13000, False)]
)
def test_dependent_launches_need_sm_90_and_a_driver_for_cuda_12_3(settings, card, compiler, major, version, dependent):
    card.major, card.driver, kernel = major, version, MagicMock()
    cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES).ops.launch(kernel, (1,))
    assert kernel[1,].call_args.kwargs["launch_pdl"] is dependent


@pytest.mark.triton
@pytest.mark.parametrize("major", [10, 12])
def test_blackwell_needs_triton_3_7_1(settings, card, compiler, monkeypatch, major):
    card.major = major
    monkeypatch.setattr(compiler, "__version__", "3.7.0")
    with pytest.raises(StartupError, match=r"race on H100; install torch 2\.13"):
        cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES)
    monkeypatch.setattr(compiler, "__version__", "3.7.1+git1a2b")
    assert cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES).name == "H100"


def test_a_crowd_with_drafts_and_long_contexts_gets_parallel_attention():
    """At Llama 3.1 8B's heads and default length: 256 tokens, each 16,000 positions into its sequence."""
    extent = Extent(4096, 128, 256, 131072, Heads(query=32, kv=8, dim=128, group=4), 28672, 128256)
    assert sizes.attention_partials(extent) >= 256 * sizes.ceil_div(16000, sizes.ATTENTION_SPLIT)


@pytest.mark.triton
def test_a_card_that_other_programs_fill_is_refused_before_loading(settings, card, compiler):
    card.free = 2**20
    with pytest.raises(StartupError, match="other programs"):
        cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES)


@pytest.mark.triton
def test_an_unwritable_compile_cache_is_replaced(settings, card, compiler, caplog):
    compiler.knobs.cache.dir = f"{settings.model.path}/config.json/cache"
    cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES)
    assert compiler.knobs.cache.dir.startswith(settings.run_dir) and "TRITON_CACHE_DIR" in caplog.text


@pytest.mark.triton
def test_nccl_stays_on_loopback_unless_the_user_says_otherwise(settings, card, compiler, monkeypatch):
    join = create_autospec(torch.distributed.init_process_group)
    monkeypatch.setattr(torch.distributed, "init_process_group", join)
    monkeypatch.setattr(os, "environ", {"NCCL_NVLS_ENABLE": "1"})
    assert callable(cuda.open_device(settings, torch.bfloat16, PLANNED_BYTES).connect(torch.distributed.HashStore()))
    assert os.environ == {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0", "NCCL_NVLS_ENABLE": "1"}
    assert join.call_args.args == ("nccl",)


@pytest.mark.triton
@pytest.mark.parametrize(("dtype", "block"), [(torch.bfloat16, None), (torch.int8, None), (torch.float8_e4m3fn, 128)])
def test_the_plan_counts_exactly_what_packing_takes(dtype, block):
    from lockstep.kernels.cuda.ops import CudaOps

    scales = torch.ones(3, 70, 3 if block else 1) if dtype.itemsize == 1 else None
    weight = CudaOps("cpu", torch.bfloat16).pack(Matrix.of(torch.zeros(3, 70, 300, dtype=dtype), scales, block))
    taken = weight.data.nbytes + (0 if scales is None else weight.scales.nbytes)
    assert taken == 3 * sizes.packed_bytes(70, 300, WeightFormat(dtype, scales is not None, block))


@pytest.mark.triton
def test_a_matrix_uploaded_in_pieces_is_laid_out_as_one_uploaded_whole(monkeypatch):
    from lockstep.kernels.cuda import ops, packing

    matrix, backend = torch.arange(2 * 300 * 100.0).view(2, 300, 100), ops.CudaOps("cpu", torch.float32)
    whole = backend.pack(Matrix.of(matrix))
    monkeypatch.setattr(packing, "UPLOAD_BYTES", 2 * 64 * 128 * 4)
    assert torch.equal(backend.pack(Matrix.of(matrix)).data, whole.data)
