"""TGI's generate.v3 service, driven as its router and its benchmark drive a shard."""

import math

import pytest

from lockstep.proto import generate_pb2 as pb
from tests.support.rpc import KEY, TgiClient, frozen, ids_of, refused, tgi_request
from tests.support.server import wait_until

PROMPTS = ["Once upon a time", "Dear sir", "The sea"]


@pytest.fixture(params=["tcp", "unix"])
def target(request, guarded, socket_path):
    return f"127.0.0.1:{guarded.grpc_port}" if request.param == "tcp" else f"unix://{socket_path}"


@pytest.fixture
def tgi(guarded, socket_path):
    with TgiClient(f"unix://{socket_path}", KEY) as client:
        yield client
        client.ClearCache()


def native_ids(tiny, prompt, count, **parameters):
    return [token["id"] for token in tiny.generate(prompt, max_new_tokens=count, **parameters)["details"]["tokens"]]


def test_the_calls_of_text_generation_benchmark(tiny, tgi, socket_path):
    [url] = tgi.ServiceDiscovery().urls
    assert url == f"unix://{socket_path}"
    text = "Lorem ipsum dolor sit amet, consectetur adipiscing elit. " * 4
    expected = native_ids(tiny, text, 8, truncate=10)
    with TgiClient(url, KEY) as shard:
        shard.ClearCache()
        for size in (1, 2, 4):
            step = shard.start(0, *(tgi_request(index, text, 8, truncate=10) for index in range(size)))
            assert (step.batch.id, step.batch.size, step.batch.max_tokens) == (0, size, size * 18)
            assert step.total_ns >= step.forward_ns > 0
            generations = shard.finish(step)
            assert {index: ids_of(each) for index, each in generations.items()} == dict.fromkeys(range(size), expected)


def test_a_routers_start_up(tgi):
    info = tgi.Info()
    assert (info.dtype, info.block_size, info.requires_padding) == ("torch.bfloat16", 16, False)
    dummy = pb.Request(input_chunks={"chunks": [{"text": "_test"}, {"image": {"data": b"x", "mimetype": "image/png"}}]})
    echoed = tgi.Warmup(batch={"requests": [dummy, dummy]}, max_input_tokens=100, max_total_tokens=200)
    assert (echoed.max_input_tokens, echoed.max_total_tokens) == (100, 200)
    derived = tgi.Warmup()
    assert (derived.max_input_tokens, derived.max_total_tokens) == (2047, 2048)
    assert derived.max_supported_total_tokens >= 2048
    with refused("INVALID_ARGUMENT", "2048"):
        tgi.Warmup(max_total_tokens=4096)
    assert tgi.Health() == pb.HealthResponse()


def test_batches_merge_and_filter_without_changing_an_answer(tiny, tgi):
    # Every request names the same blocks, which the server must ignore.
    short, long, late = (
        tgi_request(index, PROMPTS[index], count, blocks=[1, 1], slots=[9, 9], cache_len=1, chunk_len=1)
        for index, count in enumerate((2, 6, 4))
    )
    steps = [tgi.start(10, short, long), tgi.start(11, late)]
    steps.append(tgi.Decode(batches=[step.batch for step in steps]))
    assert (steps[-1].batch.id, steps[-1].batch.request_ids) == (10, [0, 1, 2])
    assert [each.HasField("generated_text") for each in steps[-1].generations] == [True, False, False]
    kept = tgi.FilterBatch(batch_id=10, request_ids=[1, 2]).batch
    assert kept.request_ids == [1, 2]
    with refused("NOT_FOUND"):
        tgi.Decode(batches=[{"id": 11}])

    joined = tgi.start(12, tgi_request(3, PROMPTS[0], 3), cached_batch=kept)
    assert (joined.batch.id, joined.batch.request_ids) == (10, [1, 2, 3])
    rest = tgi.finish(joined)
    for index, count in enumerate((2, 6, 4, 3)):
        generations = [each for step in steps for each in step.generations if each.request_id == index]
        assert ids_of(generations + rest.get(index, [])) == native_ids(tiny, PROMPTS[index % 3], count)
    with refused("NOT_FOUND"):
        tgi.Decode(batches=[kept])


def test_generations_carry_what_the_native_api_reports(tiny, tgi):
    stopping = {"max_new_tokens": 30, "stop_sequences": ["blue"]}
    parameters = {"grammar": "red blue pink", "grammar_type": pb.GRAMMAR_TYPE_REGEX, "do_sample": True, "seed": 9}
    request = tgi_request(
        5, PROMPTS[0], 0, parameters, stopping_parameters=stopping, prefill_logprobs=True, top_n_tokens=2
    )
    first, *_, last = generations = tgi.finish(tgi.start(0, request))[5]
    grammar = {"type": "regex", "value": "red blue pink"}
    options = {"do_sample": True, "seed": 9, "top_n_tokens": 2, "decoder_input_details": True}
    native = tiny.generate(PROMPTS[0], max_new_tokens=30, stop=["blue"], grammar=grammar, **options)
    details = native["details"]
    assert last.generated_text == pb.GeneratedText(
        text=native["generated_text"],
        generated_tokens=details["generated_tokens"],
        finish_reason=pb.FINISH_REASON_STOP_SEQUENCE,
        seed=9,
    )
    assert first.prefill_tokens.ids == [token["id"] for token in details["prefill"]]
    assert math.isnan(first.prefill_tokens.logprobs[0])
    assert not last.HasField("prefill_tokens")
    assert [each.top_tokens[0].ids for each in generations] == [[t["id"] for t in top] for top in details["top_tokens"]]


def test_a_connection_cannot_touch_anothers_batch(tiny, target):
    with TgiClient(target, KEY) as owner, TgiClient(target, KEY) as other:
        step = owner.start(0, tgi_request(0, PROMPTS[0], 4))
        with refused("NOT_FOUND"):
            other.Decode(batches=[step.batch])
        with refused("NOT_FOUND"):
            other.FilterBatch(batch_id=0, request_ids=[0])
        other.ClearCache(id=0)
        other.ClearCache()
        assert ids_of(other.finish(other.start(0, tgi_request(0, PROMPTS[1], 4)))[0]) == native_ids(tiny, PROMPTS[1], 4)
        assert ids_of(owner.finish(step)[0]) == native_ids(tiny, PROMPTS[0], 4)


def test_held_batches_are_bounded_and_go_with_their_socket(tgi, socket_path):
    def admitted():
        call = tgi.stub.Prefill.future(pb.PrefillRequest(batch={"requests": [tgi_request(0, "a", 1)]}), **tgi.options)
        return call.exception() is None

    with TgiClient(f"unix://{socket_path}", KEY) as hoarder:
        hoarder.start(0, *(tgi_request(index, "a", 2) for index in range(4)))
        with refused("RESOURCE_EXHAUSTED"):
            tgi.start(0, tgi_request(0, "a", 1))
    wait_until(admitted, "the closed connection's batch to go", timeout=50)  # sooner than it would expire


def test_a_cancelled_prefill_leaves_nothing_running(guarded, tgi):
    dropped, received = guarded.metric("tgi_request_failure", err="dropped"), guarded.metric("tgi_request_count")
    with frozen(guarded):
        call = tgi.stub.Prefill.future(pb.PrefillRequest(batch={"requests": [tgi_request(0, "a", 9)]}), **tgi.options)
        wait_until(lambda: guarded.metric("tgi_request_count") > received, "the request")
        with refused("FAILED_PRECONDITION", "in use"):
            tgi.Decode(batches=[{"id": 0}])
        call.cancel()
        wait_until(lambda: guarded.metric("tgi_request_failure", err="dropped") > dropped, "the request to end")
    with refused("NOT_FOUND"):
        tgi.Decode(batches=[{"id": 0}])


def test_a_bad_call_leaves_the_batch_as_it_was(tiny, tgi):
    step = tgi.start(0, tgi_request(0, PROMPTS[0], 4))
    image = pb.Request(id=1, input_chunks={"chunks": [{"image": {"data": b"x"}}]})
    bad_regex = tgi_request(1, "a", 1, {"grammar": "(ab", "grammar_type": pb.GRAMMAR_TYPE_REGEX})
    for request, complaint in [
        (image, "images"),
        (bad_regex, "grammar is not valid"),
        (tgi_request(1, "a", 1, adapter_id="lora"), "no adapters"),
        (tgi_request(0, "a", 1), "same id"),
    ]:
        with refused("INVALID_ARGUMENT", complaint):
            tgi.start(1, request, cached_batch=step.batch)
    with refused("INVALID_ARGUMENT", "`request_ids`"):
        tgi.FilterBatch(batch_id=0, request_ids=[7])
    with refused("INVALID_ARGUMENT"):
        tgi.Decode(batches=[step.batch, step.batch])
    assert ids_of(tgi.finish(step)[0]) == native_ids(tiny, PROMPTS[0], 4)
