"""The arena never lays two live buffers over each other.

A step is traced with every buffer in memory of its own, which shows the ops that touch each. No op runs.
"""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from lockstep.kernels.layouts import Batch, Norm, NormKind, StateSlots
from lockstep.kernels.ops import Ops
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.devices.cpu import HostDevice
from lockstep.shard.execution.kv_pool import CacheShape
from lockstep.shard.execution.synthetic import square_unit
from lockstep.shard.execution.tower import TowerRunner
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.drafts import blueprints
from lockstep.shard.model.heads.language_model import LanguageModel, LanguageModelSpec
from lockstep.shard.model.heads.mtp import mtp_model
from lockstep.shard.model.model import Model
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.step import Extras
from lockstep.shard.model.vision.tower import Tower
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.weights.loader import Linear
from lockstep.shard.weights.sources import MatrixSource, NgramSource, NormSource
from tests.support.families import MODELS, tiny_config
from tests.support.local_model import read_config
from tests.support.poolers import POOLERS, write_pooler
from tests.support.towers import TOWERS
from tests.support.vision import write_idefics3

TOKENS, LOGIT_ROWS = 8, 4


class Trace(Ops):
    activation_dtype = torch.float32

    def __init__(self):
        self.touched = []  # for each op, the addresses of its tensors' storages

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def call(self, op, *arguments):
        self.touched.append({each.untyped_storage().data_ptr() for each in tensors_in(arguments)})


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif dataclasses.is_dataclass(value):
            yield from tensors_in(vars(value).values())


def stand_in(source):
    if isinstance(source, MatrixSource):
        return Linear(None, None)
    if isinstance(source, NgramSource):
        return SimpleNamespace(table=None)
    return Norm(NormKind.RMS) if isinstance(source, NormSource) else torch.zeros(getattr(source, "size", 1))


def lifetimes(blueprint, extent, weights):
    """The first and last op of each buffer. What the head's pass takes from the trunk is needed by later passes too."""
    ops, ids = Trace(), torch.zeros(TOKENS, dtype=torch.int32)
    model = Model(blueprint, weights, extent, ops, lambda *arguments: ops.call("gather", *arguments))
    buffers = [buffer for buffer, _ in blueprint.needs.arena.layout(extent)]
    for buffer in buffers:
        buffer.tensor = buffer.tensor.clone()
    batch = Batch(**{field.name: ids for field in dataclasses.fields(Batch)})
    extras = Extras(state_slots=StateSlots(ids, ids), slots=(ids, ids), token_types=ids)
    model.forward(batch, extras)
    trunk = len(ops.touched)
    ops.call("sample", model.logits(batch, extras, ids[:LOGIT_ROWS], ids[:1]))
    return spans_of(buffers, ops, trunk)


def spans_of(buffers, ops, trunk=0):
    spans = {}
    for buffer in buffers:
        address = buffer.tensor.untyped_storage().data_ptr()
        uses = [index for index, touched in enumerate(ops.touched) if address in touched]
        if buffer.fill:
            spans[buffer] = 0, len(ops.touched)
        elif uses:
            spans[buffer] = uses[0], len(ops.touched) if uses[0] < trunk <= uses[-1] else uses[-1]
    return spans


def nested_pairs(scope, outer=()):
    held = (*outer, *scope.buffers)
    yield from itertools.combinations(held, 2)
    for inner in scope.inner:
        yield from nested_pairs(inner, held)


def overlaps(arena, extent, spans):
    places, kept_apart = dict(arena.layout(extent)), set(nested_pairs(arena))
    for one, other in itertools.combinations(spans, 2):
        together = max(spans[one][0], spans[other][0]) <= min(spans[one][1], spans[other][1])
        # Luck may part the buffers of sibling scopes at these sizes, so only nesting counts.
        if together and not ((one, other) in kept_apart and places[one].stop <= places[other].start):
            yield one, other


def clashes(folder, name, shards):
    if name in POOLERS:
        write_pooler(folder, POOLERS[name])
    else:
        (folder / "config.json").write_text(json.dumps(tiny_config(name).to_dict()))
    config, found = read_config(folder), []
    for draft in {None, config.mtp_layer and mtp_model(config, config.mtp_layer)}:
        rank = blueprints(config, draft, Partition(shards - 1, shards), torch.float32, torch.int16)
        CacheShape(rank, 0).allocate(Trace(), Capacity(num_blocks=2, state_slots=2))
        weights = ModelWeights({source: stand_in(source) for each in rank for source in each.sources})
        for blueprint in rank:
            extent = blueprint.extent(TOKENS, 1, LOGIT_ROWS, TOKENS)
            found += overlaps(blueprint.needs.arena, extent, lifetimes(blueprint, extent, weights))
    return found


@pytest.mark.parametrize("name", [*MODELS, *POOLERS])
def test_no_two_live_buffers_overlap(tmp_path, name):
    assert not clashes(tmp_path, name, shards=1) and not clashes(tmp_path, name, shards=3)


def tower_clashes(folder):
    spec, ops = read_config(folder).tower, Trace()
    tower = Tower(spec, Partition(2, 3), torch.float32)
    weights = ModelWeights({source: stand_in(source) for source in tower.sources})
    model = SimpleNamespace(ops=ops, weights=weights, lora=None, gather=lambda *each: ops.call("gather", *each))
    runner = TowerRunner(tower, model, HostDevice(ops, "cpu"), spec.processor.max_rows + 1)
    buffers = [buffer for buffer, _ in tower.needs.arena.layout(tower.extent)]
    for buffer in buffers:
        buffer.tensor = buffer.tensor.clone()
    ops.matmul = lambda x, *others: (planned.remove(x.shape[1]), Ops.matmul(ops, x, *others))
    planned = [source.stored_width for source in tower.projections]  # which size the ops' scratch
    ops.call("upload", *(table.buffer.tensor for table in tower.tables))
    runner.run([square_unit(spec, 16, range(len(tower.stages)))])
    return list(overlaps(tower.needs.arena, tower.extent, spans_of(buffers, ops)))


@pytest.mark.parametrize("kind", TOWERS)
def test_no_two_live_buffers_of_a_tower_overlap(tmp_path, kind):
    assert not tower_clashes(TOWERS[kind](tmp_path, kind))


def test_a_result_that_is_declared_as_scratch_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Builder, "result", Builder.scratch)
    assert clashes(tmp_path, "gemma", shards=1)


def test_a_residual_that_would_not_outlive_a_stage_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.shard.model.vision.tower.Residual", lambda b: Residual(b.within()))
    assert tower_clashes(write_idefics3(tmp_path))


def test_logits_that_overwrite_what_the_next_pass_reads_are_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(LanguageModelSpec, "build", lambda spec, model, b: LanguageModel(spec, model, b.within()))
    assert clashes(tmp_path, "gemma", shards=1)
