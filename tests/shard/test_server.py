"""The service over a real socket, on a synchronous device and on one that runs behind its launches."""

import queue
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lockstep.proto import shard_pb2 as pb
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.sampling import Sampling
from lockstep.proto.steps import FIELDS
from lockstep.shard.execution.inputs import MalformedStep
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.shard.card import Card
from tests.shard.harness import CREDENTIALS, Loaded, bits, call, settings_for, warm
from tests.shard.traffic import generation, mask_of, random_steps, table
from tests.support.server import wait_until

Status = grpc.StatusCode


@pytest.fixture(params=["host", "card"])
def shard(request, small_model, run_dir):
    return Loaded(settings_for(small_model, run_dir), Card() if request.param == "card" else None)


@pytest.fixture(scope="module")
def direct(small_model):
    return Loaded(settings_for(small_model)).runner()


def refusal(method, request, metadata=CREDENTIALS):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(method, iter(request), metadata)) if isinstance(request, list) else call(method, request, metadata)
    return caught.value.code(), caught.value.details()


def every_call(stub, capacity):
    yield stub.Info, pb.InfoRequest()
    yield stub.Health, pb.HealthRequest()
    yield stub.Warmup, pb.WarmupRequest(capacity=capacity)
    yield stub.Prefill, generation(1)
    yield stub.Decode, generation(1)


def steps_started(stub):
    return call(stub.Health, pb.HealthRequest()).steps_started


@pytest.mark.parametrize("metadata", [(), (("lockstep-instance", "another-launch"),)])
def test_another_launch_is_refused_every_call(shard, metadata):
    with shard.serving() as stub:
        for method, request in every_call(stub, shard.capacity):
            assert refusal(method, request, metadata) == (
                Status.PERMISSION_DENIED,
                "this shard belongs to another launch",
            )
        warm([stub])
        assert steps_started(stub) == 0


def test_over_tcp_every_call_needs_the_secret(small_model):
    shard = Loaded(settings_for(small_model, bind_host="127.0.0.1", secret="open-sesame"))
    with shard.serving() as stub:
        assert shard.address.startswith("127.0.0.1:")
        for extra in ((), (("lockstep-secret", "open-sesamE"),)):
            for method, request in every_call(stub, shard.capacity):
                code, details = refusal(method, request, CREDENTIALS + extra)
                assert (code, "secret" in details) == (Status.PERMISSION_DENIED, True)
        assert warm([stub], (*CREDENTIALS, ("lockstep-secret", "open-sesame")))[0].free_rows >= 1
    shard.settings = replace(shard.settings, secret=None)
    with pytest.raises(StartupError, match="shared secret"), shard.serving():
        pass


def test_a_run_directory_may_have_any_name(small_model, run_dir):
    folder = Path(run_dir, "a b%20c?d#é")
    folder.mkdir()
    with Loaded(settings_for(small_model, folder)).serving() as stub:
        assert steps_started(stub) == 0
        assert (folder / "shard-0").is_socket()


def test_steps_wait_for_one_warm_up_within_the_plan(shard):
    with shard.serving() as stub:
        for method in (stub.Prefill, stub.Decode):
            assert refusal(method, generation(1))[0] == Status.FAILED_PRECONDITION
        greedy = pb.WarmupRequest(capacity=shard.capacity)
        greedy.capacity.num_blocks += 1
        assert refusal(stub.Warmup, greedy) == (Status.INVALID_ARGUMENT, "num_blocks is 66, not 2 to 65")
        assert warm([stub])[0].prefill_tokens_per_second > 0
        assert refusal(stub.Warmup, pb.WarmupRequest(capacity=shard.capacity))[0] == Status.FAILED_PRECONDITION
        assert len(list(call(stub.Prefill, iter(generation(1))))) == 1


def test_steps_run_by_number_whichever_stream_brings_them_first(shard, direct):
    steps = generation(40)
    prefills = [step for step in steps if step.number % 3 == 0]
    sent = queue.SimpleQueue()

    def decodes():
        for step in steps:
            if step.number % 3:
                yield step
                sent.put(step.number)

    with shard.serving() as stub:
        warm([stub])
        early = call(stub.Decode, decodes())
        assert sent.get() == 1
        assert steps_started(stub) == 0
        late = call(stub.Prefill, iter(prefills))
        late, early = list(late), list(early)
        assert [result.number for result in late] == [step.number for step in prefills]
        results = sorted(late + early, key=lambda result: result.number)
        assert [bits(result) for result in results] == [bits(direct.run(step)) for step in steps]
        assert steps_started(stub) == 40
        assert refusal(stub.Decode, steps[-1:]) == (Status.INVALID_ARGUMENT, "step 39 has run already; the next is 40")


def test_the_next_step_is_launched_before_the_last_is_read(small_model, run_dir, direct):
    card = Card()
    with Loaded(settings_for(small_model, run_dir), card).serving() as stub:
        warm([stub])
        card.running.clear()
        try:
            results = call(stub.Decode, iter(generation(8)))
            wait_until(lambda: steps_started(stub) > 2, "steps to be launched on a stalled card")
        finally:
            card.running.set()
        assert [bits(result) for result in results] == [bits(direct.run(step)) for step in generation(8)]


def words(*values):
    return np.array(values, np.int32).tobytes()


MALFORMED = [
    {"token_ids": words(5, 300, 7)},
    {"token_ids": words(5, -9, 7)},
    {"token_ids": words(5, 6)},
    {"token_ids": b"odd"},
    {"starts": words(254)},
    {"starts": words(-1)},
    {"lengths": words(0)},
    {"lengths": words(1, 2)},
    {"sampled_rows": words(4)},
    {"sampling": b""},
    {"sampling": Sampling(top_n=21).record},
    {"blocks": words(65)},
    {"blocks": words(-1)},
    {"blocks": words(1, 2)},
    {"blocks": b""},
    {"targets": words(1, 300, -1)},
    {"targets": words(1, 1, 1)},
    {"targets": words(1, 1)},
    {"masked": words(1)},
    {"masked": words(0, 0)},
    {"adapters": words(1)},
    {"masks": mask_of([1])},
    {"bias_counts": words(1), "bias_ids": words(300), "bias_values": words(0)},
    {"bias_counts": words(2), "bias_ids": words(1), "bias_values": words(0)},
]


def test_a_malformed_step_is_refused_and_harms_nothing(shard, direct):
    with shard.serving() as stub:
        warm([stub])
        for fields in MALFORMED:
            step = build_step([SyntheticChunk([5, 6, 7], table(0))])
            for name, value in fields.items():
                setattr(step, name, value)
            assert refusal(stub.Prefill, [step])[0] == Status.INVALID_ARGUMENT, fields
        for chunks in ([], [SyntheticChunk([1] * 201, range(1, 14))], [SyntheticChunk([1], [1])] * 9):
            assert refusal(stub.Prefill, [build_step(chunks)])[0] == Status.INVALID_ARGUMENT
        results = call(stub.Prefill, iter(generation(3)))
        assert [bits(result) for result in results] == [bits(direct.run(step)) for step in generation(3)]
    assert not shard.failures


ARRAYS = [name for name in FIELDS if name != "sampling"]
STEPS = random_steps(0)


@settings(
    derandomize=True, max_examples=300, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(st.sampled_from(STEPS), st.sampled_from(ARRAYS), st.integers(0, 999), st.lists(st.integers(-3, 310), max_size=2))
def test_a_step_with_any_word_changed_runs_or_is_refused(direct, original, name, place, replacement):
    step = pb.Step.FromString(original.SerializeToString())
    array = getattr(step, name)
    place = 4 * (place % (len(array) // 4 or 1))
    setattr(step, name, array[:place] + words(*replacement) + array[place + 4 :])
    try:
        result = direct.run(step)
    except MalformedStep:
        return
    assert len(result.token_ids) == len(result.logprobs)
