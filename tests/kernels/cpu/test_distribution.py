"""Sampled frequencies against the exact distribution. Every draw is seeded, so the verdict never varies."""

import pytest
import torch
from scipy.stats import chisquare

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.reference import uniform
from lockstep.kernels.testing.catalogue import EXTENT
from lockstep.kernels.testing.rig import Rig
from lockstep.kernels.testing.sampling import Draw, sample

LOGITS = torch.randn(24, generator=torch.Generator().manual_seed(3))
DRAWS = 4000
SIGNIFICANCE = 1e-3


def frequencies(draws):
    ops = CpuOps()
    ops.reserve(EXTENT)
    batches = (draws[start : start + 32] for start in range(0, len(draws), 32))
    ids = torch.cat([sample(Rig(ops, torch.float32), batch)["token_ids"] for batch in batches])
    return ids.bincount(minlength=len(LOGITS)).double()


def fit(counts, weights):
    assert not counts[weights == 0].any()
    counts, weights = counts[weights > 0], weights[weights > 0].double()
    return chisquare(counts, weights / weights.sum() * counts.sum()).pvalue


@pytest.mark.parametrize(
    ("record", "kept"), [({"temperature": 1}, 24), ({"temperature": 0.6, "top_k": 9}, 9), ({"temperature": 3}, 24)]
)
def test_consecutive_seeds_follow_the_softmax(record, kept):
    counts = frequencies([Draw(LOGITS, {**record, "seed": seed}) for seed in range(DRAWS)])
    weights = (LOGITS / record["temperature"]).exp() * (LOGITS.topk(kept).values[-1] <= LOGITS)
    assert fit(counts, weights) > SIGNIFICANCE
    assert fit(counts, weights**1.5) < SIGNIFICANCE  # the test can tell a wrong temperature


def test_one_seed_follows_the_softmax_along_a_sequence():
    record = {"temperature": 1, "seed": 42}
    counts = frequencies([Draw(LOGITS, record, [0] * length) for length in range(1, 801)])
    assert fit(counts, LOGITS.exp()) > SIGNIFICANCE


def test_noise_is_uniform_inside_the_open_interval_and_unrelated_between_neighbours():
    noise = torch.stack([uniform(seed, position, 2**17) for seed, position in [(0, 0), (0, 1), (1, 0)]])
    assert 0 < noise.min() <= noise.max() < 1
    for first, second in [(noise[0], noise[1]), (noise[0], noise[2]), (noise[0, ::2], noise[0, 1::2])]:
        cells = (first * 16).long() * 16 + (second * 16).long()
        assert chisquare(cells.bincount(minlength=256)).pvalue > SIGNIFICANCE
