from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.kernels import layouts
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.checked import CheckedOps
from lockstep.proto import sampling as wire_sampling
from lockstep.proto.sampling import Sampling
from lockstep.proto.settings import BatchLimits
from lockstep.shard.execution.graphs import graph_sizes
from lockstep.shard.execution.inputs import StepShape
from lockstep.shard.execution.runner import STEPS_IN_FLIGHT
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.model.model import Model
from lockstep.shard.warmup import worst_step
from tests.shard.card import Card
from tests.shard.harness import LIMITS, Loaded, bits, ids, settings_for
from tests.shard.traffic import VOCAB_SIZE, generation, mask_of, random_chunks, random_steps, table


@pytest.fixture(scope="module", params=["small_model", "expert_model"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def host(model):
    return Loaded(settings_for(model)).runner()


@pytest.fixture
def card():
    return Card()


@pytest.fixture
def on_card(model, card):
    return Loaded(settings_for(model, limits=replace(LIMITS, speculate=2), cuda_graphs=(1, 2, 4, 8)), card).runner()


def rows_of(result):
    """Each row's token, logprob and top list, in a form that the step's other rows cannot change."""
    logprobs = np.frombuffer(result.logprobs, np.int32).tolist()
    tops = (np.frombuffer(each, np.int32).reshape(len(logprobs), result.top_width) for each in bits(result)[2:])
    top_lists = [[pair for pair in zip(*row, strict=True) if pair[0] >= 0] for row in zip(*tops, strict=True)]
    return list(zip(ids(result), logprobs, top_lists, strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_a_packed_step_gives_each_chunk_what_it_gets_alone(host, seed):
    traffic = list(random_chunks(seed))
    together = [rows_of(host.run(build_step(list(chunks.values())))) for chunks in traffic]
    assert len(together[0]) > host.shape.logit_rows
    alone = [
        [row for chunk in chunks.values() for row in rows_of(host.run(build_step([chunk]), replay=False))]
        for chunks in traffic
    ]
    assert together == alone


def test_scored_rows_match_transformers_across_passes_of_the_head(host, model):
    from transformers import AutoModelForCausalLM

    tokens = torch.randint(VOCAB_SIZE, (200,), generator=torch.Generator().manual_seed(0))
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = oracle(tokens[None]).logits[0].detach().log_softmax(-1)[torch.arange(199), tokens[1:]]
    result = host.run(build_step([SyntheticChunk(tokens.tolist(), range(1, 14), targets=tokens[1:].tolist())]))
    assert ids(result)[:-1] == tokens[1:].tolist()
    # The cache's rounding can tip a near tie between two experts, so one row may stray; a misplaced pass moves 64.
    assert (np.abs(np.frombuffer(result.logprobs, np.float32)[:-1] - expected.numpy()) > 0.05).sum() <= 2


def test_masks_and_biases_reach_their_own_rows_in_every_pass(host):
    chunks = [
        SyntheticChunk([1] * 62, table(0), targets=[2] * 61, masks=mask_of([11])),
        SyntheticChunk([1], table(1), sampling=Sampling(logit_bias=((12, 1e4),))),
        SyntheticChunk(
            [1] * 4, table(2), sampled_rows=4, masks=b"".join(mask_of([token]) for token in (13, 14, 15, 16))
        ),
        SyntheticChunk([1], table(3), sampling=Sampling(logit_bias=((5, -1.0), (17, 1e4)))),
    ]
    assert ids(host.run(build_step(chunks))) == [2] * 61 + [11, 12, 13, 14, 15, 16, 17]


def test_a_placeholder_stands_for_the_token_just_sampled(host):
    ahead = [host.run(step) for step in generation(6)]
    for step, before, expected in zip(generation(6)[1:], ahead, ahead[1:], strict=False):
        step.token_ids = before.token_ids
        assert bits(host.run(step)) == bits(expected)


def test_on_the_cpu_no_python_runs_for_an_op(host, monkeypatch):
    monkeypatch.delattr(Model, "forward")
    monkeypatch.delattr(Model, "logits")
    assert [len(ids(host.run(step))) for step in generation(2)] == [1, 1]


@pytest.mark.parametrize("seed", range(2))
def test_replayed_graphs_launched_ahead_give_the_bits_of_eager_steps(host, on_card, seed):
    steps = random_steps(seed) + generation(6)
    results = []
    for first in range(0, len(steps), STEPS_IN_FLIGHT):
        launched = [on_card.launch(step) for step in steps[first : first + STEPS_IN_FLIGHT]]
        results += [bits(result()) for result in launched]
    assert results == [bits(host.run(step, replay=False)) for step in steps]


def test_a_decode_step_is_one_upload_and_one_replay(on_card, card):
    for tokens in (1, 3):
        calls, uploads = card.ops.eager_calls, len(card.uploads)
        on_card.run(build_step([SyntheticChunk([1] * tokens, table(index), sampled_rows=tokens) for index in range(7)]))
        assert (card.ops.eager_calls, len(card.uploads)) == (calls, uploads + 1)
    on_card.run(build_step([SyntheticChunk([1] * 25, table(0))]))
    assert card.ops.eager_calls > calls


def test_at_default_flags_no_step_of_128_requests_with_drafts_launches_from_python(small_model, card):
    limits = BatchLimits(max_total_tokens=64, max_batch_total_tokens=4096, max_batch_prefill_tokens=600, speculate=3)
    settings = settings_for(small_model, limits=limits)
    on_card, host = Loaded(settings, card).runner(), Loaded(settings).runner()
    sampling, calls = Sampling(seed=1, temperature=1, logit_bias=((7, 2.0),)), card.ops.eager_calls
    for requests, rows, prompt in [(1, 1, 0), (33, 1, 0), (128, 1, 0), (128, 4, 0), (127, 4, 60), (3, 2, 33)]:
        masks = [mask_of(range(index, 200)) * rows * (index % 2) for index in range(requests)]
        chunks = [SyntheticChunk([9] * rows, [1 + i], 0, rows, sampling, masks=masks[i]) for i in range(requests)]
        step = build_step(chunks + [SyntheticChunk([8] * prompt, range(200, 204))] * bool(prompt))
        assert bits(on_card.run(step)) == bits(host.run(step))
    assert card.ops.eager_calls == calls


def test_an_upload_holds_only_the_blocks_in_use(on_card, card):
    for sequences in (1, 7):
        on_card.run(build_step([SyntheticChunk([1], table(index), start=20) for index in range(sequences)]))
    assert card.uploads[-1] - card.uploads[-2] == 6 * 2 * 4


def test_the_double_exposes_a_value_baked_into_a_capture(host, on_card, monkeypatch):
    forward = Model.forward

    def with_copied_positions(self, batch, extras):
        forward(self, replace(batch, positions=batch.positions.clone()), extras)

    on_card.run(generation(1)[0])
    with monkeypatch.context() as patch:
        patch.setattr(Model, "forward", with_copied_positions)
        on_card.prepare([1])
    assert [bits(on_card.run(step)) for step in generation(3)] != [bits(host.run(step)) for step in generation(3)]


UNWRITTEN_CODE = -32768  # codes are symmetric, so no value is given this one


def test_padding_reads_no_unused_slot_and_writes_none(host, model):
    runner = Loaded(settings_for(model, cuda_graphs=(4,)), Card()).runner()
    runner.run(
        build_step([SyntheticChunk([9], table(index), start=40) for index in range(4)])
    )  # leaves a stale fourth row
    layers = [layouts.KvCache(*cache.tensors) for cache in runner.model.blueprint.needs.caches]
    for layer in layers:
        layer.scales.fill_(torch.nan)
        layer.data.fill_(UNWRITTEN_CODE)
    runner.cache.slot_tokens.fill_(-7)
    prompts = build_step([SyntheticChunk([3, 4, 5, 6, 7], table(index)) for index in range(3)])
    decodes = build_step([SyntheticChunk([10 + index], table(index), start=5) for index in range(3)])
    assert table(0)[0] == runner.capacity.num_blocks - 1

    assert [bits(runner.run(step)) for step in (prompts, decodes)] == [
        bits(host.run(step, replay=False)) for step in (prompts, decodes)
    ]
    written = torch.zeros_like(runner.cache.slot_tokens, dtype=torch.bool)
    written[[table(index)[0] for index in range(3)], :6] = True
    assert torch.equal(runner.cache.slot_tokens != -7, written)
    for layer in layers:
        for stored in (layer.scales.isfinite(), layer.data != UNWRITTEN_CODE):
            values_a_slot = stored[0].numel() // layouts.BLOCK_TOKENS
            assert torch.equal(stored.flatten(1).sum(1), written.sum(1) * values_a_slot)


class MetaDevice(Card):
    def __init__(self):
        super().__init__()
        self.ops = CheckedOps(ReferenceOps("meta"))
        self.ops.skips_padding = False

    def copy(self, source, target):
        assert (source.shape, source.dtype) == (target.shape, target.dtype)
        assert source.is_meta != target.is_meta

    def fence(self):
        return lambda: None


def test_no_step_reads_a_value_from_the_device(model):
    runner = Loaded(settings_for(model), MetaDevice()).runner()
    assert runner.cache.slot_tokens.is_meta
    for step in (*generation(2), *random_steps(0)):
        assert bits(runner.run(step)) == bits(runner.run(step, replay=False))


def test_the_worst_step_fills_every_bound_and_allocates_no_tensor_of_the_vocabulary(host):
    step = worst_step(host)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = host.run(step)
    assert len(ids(result)) == host.capacity.max_step_tokens
    assert len(step.starts) == 4 * host.capacity.max_step_sequences
    assert result.top_width == wire_sampling.MAX_TOP_N
    assert max(event.cpu_memory_usage for event in profile.events()) < 4 * VOCAB_SIZE


@pytest.mark.parametrize(
    ("batch_sizes", "speculate", "expected"),
    [
        (None, 0, [1, 2, 4, 8, 16, 32, 40]),
        ((), 0, []),
        ((0,), 3, []),
        ((1, 2, 4, 32), 0, [1, 2, 4, 6]),
        ((1, 4, 32), 6, [1, 4, 6, 7, 28, 40]),
    ],
)
def test_buckets_cover_drafts_and_stay_within_the_largest_step(batch_sizes, speculate, expected):
    shape = StepShape(tokens=40, sequences=6, positions=64, logit_rows=40, vocab_size=VOCAB_SIZE, sampled_rows=40)
    assert sorted(graph_sizes(batch_sizes, speculate, shape)) == expected
