"""The cases of sparse attention can fail, and on the CPU a wrong selection never reaches memory."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.layouts import BLOCK_TOKENS, Indexer
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.attention import AttentionShape
from lockstep.kernels.testing.catalogue import EXTENT, GROUPED, all_cases
from lockstep.kernels.testing.pages import Run
from lockstep.kernels.testing.rig import Mismatch, Rig
from lockstep.kernels.testing.sparse import SparseScene

INDEXER, RUNS = Indexer(num_heads=2, dim=64, ratio=4, top_k=2), [Run(0, 19, 20)]


class TiesGoToTheLaterGroup(ReferenceOps):
    def select_groups(self, indexer, q, batch, keys, scores, out):
        keys = keys.clone()
        keys[batch.block_tables.long()] *= 1 + 1e-6 * torch.arange(len(batch.block_tables))[:, None, None]
        super().select_groups(indexer, q, batch, keys, scores, out)


class ForgetsAnEarlierStepsShifts(ReferenceOps):
    def rope_and_store_index(self, *arguments):
        arguments[-2].zero_()
        super().rope_and_store_index(*arguments)


@pytest.mark.parametrize(
    ("faulty", "name"), [(TiesGoToTheLaterGroup, "selected("), (ForgetsAnEarlierStepsShifts, "index_keys")]
)
def test_a_fault_is_caught(faulty, name):
    with pytest.raises(Mismatch):
        next(case for case in all_cases() if case.name.startswith(name)).check(faulty())


@pytest.fixture
def scene():
    (ops := CpuOps()).reserve(EXTENT)
    scene = SparseScene(Rig(ops, torch.float32), AttentionShape(GROUPED, torch.int16, axes=3), INDEXER, [20])
    scene.rig.ops = ops  # the library's own checks
    scene.fill(RUNS)
    return scene


@pytest.mark.parametrize("slot", [-4, 1, 3 * BLOCK_TOKENS])
def test_a_group_outside_the_cache_is_refused(scene, slot):
    q, selection, batch = scene.store(RUNS), scene.select(RUNS), scene.pages.batch(RUNS)
    selection[0, 1] = slot
    with pytest.raises(ValueError, match="out of range"):
        scene.rig.ops.sparse_attention(INDEXER, q, GROUPED, batch, scene.cache, selection, q.clone())


def test_stored_shifts_that_leave_the_rotary_table_are_refused(scene):
    scene.first_shifts.fill_(-17)
    with pytest.raises(ValueError, match="beyond the rotary table"):
        scene.step(RUNS)


def test_scores_need_room_for_every_group(scene):
    scene.lengths = [19]
    with pytest.raises(ValueError, match="no room"):
        scene.step(RUNS)


def test_each_kind_of_attention_refuses_the_others_cache(scene):
    q = scene.store(RUNS)
    with pytest.raises(ValueError, match="keys together"):
        scene.rig.ops.attention(q, GROUPED, scene.pages.batch(RUNS), scene.cache, q.clone())
    scene.cache = replace(scene.cache, key_run=BLOCK_TOKENS)
    with pytest.raises(ValueError, match="keys together"):
        scene.step(RUNS)
