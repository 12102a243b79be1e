"""What the CPU's latent attention refuses, and how exact its integer sums are."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.latent import LatentHeads
from lockstep.kernels.testing.catalogue import EXTENT, FLOATS
from lockstep.kernels.testing.latent import LatentScene, LatentShape
from lockstep.kernels.testing.matmul import RandomWeight
from lockstep.kernels.testing.pages import Run
from lockstep.kernels.testing.rig import Rig

HEADS = LatentHeads(query=2, latent=32, plain=4, rope=8)


def unchecked_rig():
    rig = Rig(ops := CpuOps(), torch.float32)
    ops.reserve(EXTENT)
    rig.ops = ops
    return rig


@pytest.mark.parametrize(
    ("name", "spoil", "problem"),
    [
        ("gains", lambda gains: gains[1:], "do not fit the heads"),
        ("rotary", lambda rotary: rotary[:2], "beyond the rotary table"),
        ("absorbed", lambda rows: [rows[0][:, :1]], "do not fit the heads"),
        ("cache", lambda cache: replace(cache, scales=None), "scales do not fit"),
        ("cache", lambda cache: replace(cache, equalizers=torch.ones(4)), "equalizers do not fit"),
        ("cache", lambda cache: replace(cache, data=cache.data[:0], scales=cache.scales[:0]), "block id"),
        ("cache", lambda cache: replace(cache, data=cache.data.view(torch.float16)), "must hold int16"),
        ("layer", lambda layer: replace(layer, heads=replace(HEADS, latent=24, rope=16)), "multiple of 16"),
    ],
)
def test_a_bad_argument_is_refused(name, spoil, problem):
    scene = LatentScene(unchecked_rig(), LatentShape(HEADS, torch.int16), [3])
    setattr(scene, name, spoil(getattr(scene, name)))
    with pytest.raises(ValueError, match=problem):
        scene.step([Run(0, 0, 3)])


@pytest.mark.parametrize(("inputs", "width", "outputs"), [(8, 14, 8), (8, 17, 8), (8, 16, 7), (528, 1056, 8)])
def test_heads_that_do_not_fit_their_weight_are_refused(inputs, width, outputs):
    rig = unchecked_rig()
    weight = RandomWeight(rig, FLOATS[0], 2, 4, inputs).pack()
    with pytest.raises(ValueError, match=r"do not fit|at most 512"):
        rig.ops.head_matmul(rig.normal(1, width), weight, rig.blank(1, outputs), rig.live(1))


@pytest.mark.parametrize("sharpness", [0.1, 1, 8])
def test_an_int16_cache_is_about_as_exact_as_float16(sharpness):
    """The yardstick is float32 arithmetic on inputs that were rounded to float16."""

    def attend(cache_dtype, rounding=torch.float32):
        scene = LatentScene(unchecked_rig(), LatentShape(LatentHeads(16, 512, 0, 64), cache_dtype), [600])
        scene.absorbed[0] *= sharpness
        scene.absorbed, scene.q, scene.kv = ([rows[0].to(rounding)] for rows in (scene.absorbed, scene.q, scene.kv))
        scene.store([Run(0, 0, 596)])
        return scene.step([Run(0, 596, 600)])

    exact = attend(torch.float32)
    assert (attend(torch.int16) - exact).norm() < 2 * (attend(torch.float32, torch.float16) - exact).norm()
