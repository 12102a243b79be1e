"""A quantized GGUF's matrices: their values, their memory, and what is refused."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from lockstep.kernels.blocks import BlockType, split_blocks
from lockstep.kernels.cpu.ops import packed_bytes
from lockstep.kernels.reference.matmul import dequantize
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.parts import open_model
from lockstep.shard.model.model import Blueprint
from lockstep.shard.planning.planner import make_planner
from lockstep.shard.planning.report import render
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Loader
from lockstep.shard.weights.sources import KvEqualizerSource, MatrixSource
from tests.shard.harness import settings_for
from tests.support.checkpoints import read_tensors
from tests.support.gguf_blocks import SCALE_BYTES, random_tensor, write_blocks_model
from tests.support.gguf_files import quantized, write_gguf
from tests.support.local_model import read_config

Q8_0 = gguf.GGMLQuantizationType.Q8_0
OTHERS = ["Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4"]


def sources_of(path, **settings):
    return Blueprint(read_config(path, arithmetic=None, **settings)).sources


def read_all(path):
    with Checkpoint(path) as checkpoint:
        loader = Loader(checkpoint, sources := sources_of(path), None)
        for source in sources:
            yield source, loader.read(source)[0]


@pytest.mark.parametrize("kind", OTHERS)
def test_another_type_is_served_in_the_nearest_one_and_the_plan_says_so(tmp_path, kind):
    path, twin = write_blocks_model(tmp_path, {"attn_[qk]": kind, "": "Q4_0"})
    expected, checked = read_tensors(twin), 0
    for source, matrix in read_all(path):
        if isinstance(source, MatrixSource) and source.parts[0].module.endswith("q_proj"):
            weights = torch.cat([expected[f"{part.module}.weight"] for part in source.parts])
            half_a_step = {"Q3_K": 0, "NVFP4": 0.51 / 127}.get(kind, 0.52 / 31)
            errors, peaks = ((each.abs().amax(1)) for each in (dequantize(matrix) - weights, weights))
            assert (errors <= half_a_step * peaks).all()
            checked += 1
    assert checked == 2
    planner = make_planner(settings_for(path))
    assert f"{kind} as {'Q8_0' if kind == 'NVFP4' else 'Q6_K'}" in render(planner, planner.plan())


@pytest.mark.parametrize("type", BlockType, ids=lambda type: type.name)
def test_weights_stay_near_their_size_and_a_tied_head_is_the_embedding(tmp_path, type):
    path, _ = write_blocks_model(tmp_path, {"attn_v": "Q6_K", "": type.name}, tied=True)
    with Checkpoint(path) as checkpoint:
        stored = sum(each.num_bytes for each in checkpoint.tensors.values())
    assert stored <= sum(source.num_bytes(packed_bytes) for source in sources_of(path)) < 1.05 * stored


@pytest.mark.parametrize("kind", ["Q4_K", "Q3_K", "BF16"])
def test_rows_and_columns_come_back_in_the_checkpoints_order(tmp_path, kind):
    height, width, generator = 1500, 1024, np.random.default_rng(0)  # several pieces
    blocks, _ = tensor = random_tensor("tall", kind, (height, width), 1.0)
    path = write_gguf(tmp_path / "one.gguf", "llama", {}, {"tall": tensor})
    rows, columns = generator.permutation(height), generator.permutation(width)
    expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))[rows][100:]
    with Checkpoint(path, lambda files: open_model(path, files)[1]) as checkpoint:
        stored = replace(checkpoint.tensors["tall"], row_order=tuple(rows), column_order=tuple(columns))
        assert torch.equal(stored.read_rows(100, torch.empty(1400, width, dtype=stored.dtype)), expected[:, columns])
        if stored.has_blocks:
            type = BlockType.Q4_K if kind == "Q4_K" else BlockType.Q6_K
            stored.read_blocks(100, out := torch.empty(1400, 2 * type.form.bytes, dtype=torch.uint8), type.form.bytes)
            assert torch.equal(split_blocks(out, type).weights(), expected[:, 256:768])


def test_the_kv_cache_is_equalized_from_the_scales_of_blocks(tmp_path):
    def edit(tensors):
        values, output = (gguf.dequantize(tensors[f"blk.0.attn_{name}"][0], Q8_0) for name in ("v", "output"))
        values[5] *= 2.0**10
        output[:, [5, 69]] = 0
        tensors |= {"blk.0.attn_v": quantized(values, "Q8_0"), "blk.0.attn_output": quantized(output, "Q8_0")}

    path, _ = write_blocks_model(tmp_path, {"": "Q8_0"}, edit=edit)
    first, second = (found for source, found in read_all(path) if isinstance(source, KvEqualizerSource))
    assert 2.0**-11 <= first[0, 1, 5] <= 2.0**-9
    assert (first != 1).sum() == 1 and (second == 1).all()


@pytest.mark.parametrize(
    ("kind", "module", "place"),
    [("Q8_0", "token_embd", 0), ("Q4_K", "blk.1.attn_q", 2), ("MXFP4", "output", 0)]
    + [(kind, "blk.1.ffn_down", SCALE_BYTES[kind]) for kind in ("Q6_K", "Q3_K", "Q2_K")],
)
def test_a_scale_that_is_not_finite_is_refused(tmp_path, kind, module, place):
    def edit(tensors):
        tensors[module][0][-1, place : place + 2] = 255

    path, _ = write_blocks_model(tmp_path, {"": kind}, edit=edit)
    with pytest.raises(StartupError, match=r"^the tensor \S+ holds values that are not finite; [^\n]*$"):
        list(read_all(path))


def test_what_cannot_be_served(tmp_path):
    path, _ = write_blocks_model(tmp_path, {"": "Q4_K"})
    with pytest.raises(StartupError, match="already quantized to Q4_K; leave out --quantize"):
        sources_of(path, quantize="int8")
    with pytest.raises(StartupError, match="only in integers"):
        read_config(path, arithmetic="float")
    data, old = path.read_bytes(), b"token_embd.weight"
    place = data.index(old) + len(old) + 4 + 2 * 8  # after its shape
    path.write_bytes(data[:place] + gguf.GGMLQuantizationType.Q1_0.to_bytes(4, "little") + data[place + 4 :])
    with pytest.raises(StartupError, match="the type Q1_0, which is not supported"):
        sources_of(path)
