"""The model on the CPU kernels inside the test's own process, with ranks as threads, and transformers as its oracle."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.layouts import BLOCK_TOKENS, Batch, StateSlots
from lockstep.kernels.testing.checked import CheckedOps
from lockstep.proto.settings import ModelSettings
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.execution.kv_pool import CacheShape
from lockstep.shard.model.config import load_config
from lockstep.shard.model.model import Blueprint, Model
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.step import Extras
from lockstep.shard.model.weights import load_weights

PADDING_ROWS = 3
LOGIT_ROWS = 32
TOWER = re.compile("vision|visual|audio|multi_modal")  # text passes through none of these tensors


def read_config(folder, max_total_tokens=None, arithmetic="float", **settings):
    model = ModelSettings(model_id="test", path=str(folder), arithmetic=arithmetic, **settings)
    return load_config(model, max_total_tokens)


def random_ids(count, vocab_size=300):
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(count))


def our_logits(folder, ids, shards=1, backend=CpuOps, kv_dtype=torch.float32, **settings):
    """[tokens, vocab]. Every rank must end with the same."""
    config = read_config(folder, **settings)
    blueprints = [Blueprint(config, Partition(rank, shards), kv_dtype=kv_dtype) for rank in range(shards)]
    gather = ThreadGather(shards)
    with ThreadPoolExecutor(shards) as pool:
        runs = [pool.submit(_run_rank, folder, each, ids, gather, backend) for each in blueprints]
    errors = [run.exception() for run in runs if run.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    assert all(torch.equal(run.result(), runs[0].result()) for run in runs)
    return runs[0].result()


def their_model(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(folder)
    reads_images = "vision_config" in config or config.model_type == "mistral4"  # as transformers lists it
    loader = AutoModelForImageTextToText if reads_images else AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    mtp_head = f"model.layers.{config.get_text_config().num_hidden_layers}."
    unmatched = (name for name in (*report["missing_keys"], *report["unexpected_keys"]) if not TOWER.search(name))
    assert not [name for name in unmatched if not name.startswith(mtp_head)]
    return model


def their_logits(folder, ids):
    with torch.inference_mode():
        return their_model(folder)(ids[None]).logits[0]


class ThreadGather:
    def __init__(self, world_size):
        self.barrier = threading.Barrier(world_size, timeout=300)
        self.parts = {}

    def __call__(self, buffer, split, live):
        start, stop = split.own.start, split.own.stop
        assert buffer.is_contiguous()
        self.parts[threading.get_ident()] = start, stop, buffer[: int(live), ..., start:stop].clone()
        self.barrier.wait()
        assert sum(stop - start for start, stop, _ in self.parts.values()) == buffer.shape[-1]
        for start, stop, part in self.parts.values():
            buffer[: int(live), ..., start:stop] = part
        self.barrier.wait()


def _run_rank(folder, blueprint, ids, gather, backend):
    try:
        model = _build_model(folder, blueprint, len(ids), gather, backend)
        blocks = -(-len(ids) // BLOCK_TOKENS)
        capacity = Capacity(num_blocks=blocks + 1, state_slots=2)
        for tensor in CacheShape([blueprint], 0).allocate(model.ops, capacity).tensors:
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
        batch = _one_sequence(ids, blocks)
        extras = Extras(state_slots=StateSlots(_ints([0]), batch.sequences))
        model.forward(batch, extras)
        logits = []
        for rows in torch.arange(len(ids)).split(LOGIT_ROWS - PADDING_ROWS):
            logits.append(model.logits(batch, extras, _padded(rows), _ints([len(rows)]))[: len(rows)].clone())
        return torch.cat(logits)
    except BaseException:
        gather.barrier.abort()
        raise


def _build_model(folder, blueprint, tokens, gather, backend):
    ops = CheckedOps(backend())
    extent = blueprint.extent(max(tokens + 2 * PADDING_ROWS, LOGIT_ROWS), 1, LOGIT_ROWS, tokens)
    ops.reserve(extent)
    return Model(blueprint, load_weights(blueprint.sources, blueprint.config.formats, folder, ops), extent, ops, gather)


def _one_sequence(ids, blocks):
    return Batch(
        num_tokens=_ints([len(ids)]),
        num_sequences=_ints([1]),
        token_ids=_padded(ids),
        positions=_padded(torch.arange(len(ids))),
        sequences=_padded(torch.zeros(len(ids))),
        query_starts=_ints([0, len(ids)]),
        block_tables=_ints(list(range(blocks, 0, -1))),
        table_starts=_ints([0]),
    )


def _ints(values):
    return torch.tensor(values, dtype=torch.int32)


def _padded(values):
    return torch.cat([values.int(), _ints([0] * PADDING_ROWS)])
