"""The router's benchmark at a size that only shows that it still runs."""

from benchmarks.router import bursts, scheduling, streaming


def test_the_scheduling_benchmark_keeps_its_batch_and_its_cache_full():
    cost = scheduling.measure(running=16, waiting=16, cached_blocks=1000, steps=50)
    assert cost.sequences > 15 and 900 < cost.cached_blocks < 1100


def test_the_streaming_benchmark_counts_every_token(tiny_model):
    with streaming.running_router(str(tiny_model)) as router:
        for route in streaming.ROUTES:
            assert streaming.measure(router, route, streams=256, new_tokens=4).total_us > 0
        assert router.metric("lockstep_generated_tokens_total") == 2 * 256 * 4


def test_the_burst_benchmark_sends_conversations_that_are_served(tiny_model):
    with streaming.running_router(str(tiny_model)) as router:
        for conversation in bursts.CONVERSATIONS:
            assert bursts.measure(router, conversation, bodies=4, messages=10).statuses == {200: 4}
