import random
from collections import Counter

from lockstep.router.engine.balancer import Balancer
from lockstep.router.engine.pace import Pace

TEMPLATE = [1] * 40
IDLE = {0: 0, 1: 0}


def two_replicas(max_load=128, cache_tokens=100_000):
    balancer = Balancer(max_load)
    for replica in range(2):
        balancer.reset(replica, cache_tokens)
    return balancer


def prompt(prefix, suffix=0):
    return TEMPLATE + [100 + prefix] * 400 + [suffix] * 40


def test_prefixes_are_spread_and_stay_where_they_are_in_spite_of_a_common_template():
    balancer, rng = two_replicas(), random.Random(0)
    homes = [balancer.choose(prompt(prefix), IDLE) for prefix in range(8)]
    assert Counter(homes) == {0: 4, 1: 4}
    for suffix in range(100):
        prefix = rng.randrange(8)
        assert balancer.choose(prompt(prefix, suffix), {0: rng.randrange(8), 1: rng.randrange(8)}) == homes[prefix]


def test_a_prefix_does_not_hold_a_request_to_a_much_busier_or_a_full_replica():
    for balancer, load in ((two_replicas(), 20), (two_replicas(max_load=4), 4)):
        home = balancer.choose(prompt(0), IDLE)
        assert balancer.choose(prompt(0), {home: load, 1 - home: 3}) != home


def test_a_new_prompt_goes_to_the_idle_replica():
    balancer = two_replicas()
    assert {balancer.choose(prompt(prefix), {0: 1, 1: 0}) for prefix in range(4)} == {1}


def test_prefixes_are_forgotten_at_a_restart_and_past_the_size_of_the_cache():
    balancer = two_replicas(cache_tokens=1000)
    balancer.choose(prompt(0), {0: 0})
    assert balancer.choose(prompt(0), {0: 1, 1: 0}) == 0
    balancer.reset(0, 1000)
    assert balancer.choose(prompt(0), {0: 1, 1: 0}) == 1
    for prefix in range(1, 4):
        balancer.choose(prompt(prefix), {1: 0})
    assert balancer.choose(prompt(0), {0: 0, 1: 1}) == 0


def test_the_chunk_beside_streams_follows_the_measured_speed():
    pace = Pace("cpu", 450, free_rows=12, step_timeout_s=120)
    assert pace.budget.beside_streams == 224
    assert pace.budget.alone > 8192
    pace.observe(224, 1.0)
    assert pace.budget.beside_streams == 112
    pace.observe(3, 1.0)  # too small to say anything
    assert pace.budget.beside_streams == 112
    assert Pace("cuda", 40_000, free_rows=128, step_timeout_s=120).budget.beside_streams == 2000


def test_no_step_of_a_slow_model_is_planned_to_miss_its_deadline():
    assert Pace("cpu", 4, free_rows=12, step_timeout_s=120).budget.alone <= 120
