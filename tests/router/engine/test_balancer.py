import random
from collections import Counter

from lockstep.router.engine.balancer import Balancer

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
