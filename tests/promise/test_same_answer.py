"""The first promise, through the real server: equal ids and logprobs however a request is computed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.kernels.cpu.ops import available_isas
from tests.promise.answers import GREEDY, SEEDED, SMALL_FLAGS, ask, ask_all, ask_together, random_ids
from tests.support.server import Server

PROMPT = (
    "The lighthouse keeper had not spoken to anyone for eleven weeks when the boat came. It carried flour, lamp oil, "
    "two letters, and a passenger who would not give her name. He helped her onto the rocks, and asked"
)
NEW_TOKENS = 12
NO_CACHE = {"PREFIX_CACHING": "0"}


def probe(server):
    return [ask(server, PROMPT, NEW_TOKENS, **sampling) for sampling in (GREEDY, SEEDED)]


def probe_small(server):
    """Long enough to be split in attention, and with penalties, which read the history."""
    penalized = {**SEEDED, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
    return ask_all(server, [(random_ids(1100, 1), 20, GREEDY), (random_ids(37, 2), 20, penalized)], clients=2)


@pytest.fixture(scope="module")
def cold(real_model):
    """The answers of a lone request, on two threads, with its whole prompt computed in one step."""
    with Server(real_model, "--threads", 2, "--speculate", 0, env=NO_CACHE) as server:
        greedy, seeded = probe(server)
    assert greedy.ids != seeded.ids
    assert not greedy.cached_tokens and not seeded.cached_tokens
    return [greedy, seeded]


def test_from_the_prefix_cache(real, cold):
    assert probe(real) == cold
    again = probe(real)
    assert again == cold
    assert all(answer.cached_tokens >= 32 for answer in again)


def test_amid_random_traffic(real, cold):
    rng = random.Random(0)
    traffic = [
        (random_ids(rng.randint(1, 60), seed), rng.randint(1, 16), {"temperature": 1, "echo": seed % 3 == 0})
        for seed in range(8)
    ]
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(ask_all, real, traffic, clients=4)
        for sampling, expected in zip((GREEDY, SEEDED), cold, strict=True):
            assert ask_together(real, ["Once", PROMPT, PROMPT[:90]], NEW_TOKENS, **sampling)[1] == expected
        others.result()


def test_scoring_a_text_gives_the_bits_that_generating_it_gave(real, cold):
    prompt = [token["id"] for token in real.post("/tokenize", {"inputs": PROMPT}).json()]
    for answer in cold:
        assert ask(real, prompt + answer.ids, 1, echo=True).logprobs[len(prompt) : -1] == answer.logprobs


def test_in_small_chunks_on_one_thread_and_after_preemption(real_model, cold):
    flags = ["--threads", 1, "--max-batch-prefill-tokens", 7, "--max-batch-total-tokens", 144]
    with Server(real_model, *flags, env=NO_CACHE) as server:
        assert probe(server) == cold
        # All three are let in, and the pool cannot hold them to the end. The youngest gives way.
        answer = ask_together(server, ["Once", "Twice", PROMPT], 40, **SEEDED)[2]
        assert server.metric("lockstep_preemptions_total") > 0
        assert answer == ask(server, PROMPT, 40, **SEEDED)
        assert answer.logprobs[:NEW_TOKENS] == cold[1].logprobs


@pytest.mark.stress
@pytest.mark.parametrize("shards", [2, 3, 4])
def test_on_several_shards(real_model, cold, shards):
    with Server(real_model, "--num-shard", shards, "--threads", 1) as server:
        assert len(server.shard_pids()) == shards
        assert probe(server) == cold


@pytest.mark.stress
def test_on_eight_shards(small_model, plain):
    with Server(small_model, *SMALL_FLAGS, "--num-shard", 8) as server:
        assert len(server.shard_pids()) == 8
        assert probe_small(server) == probe_small(plain)


@pytest.mark.parametrize("isa", available_isas()[1:])
def test_on_each_other_instruction_set(small_model, plain, isa):
    with Server(small_model, "--cpu-isa", isa, "--threads", 2, "--max-batch-prefill-tokens", 129) as server:
        assert f"({isa})" in server.log()
        assert probe_small(server) == probe_small(plain)


@pytest.mark.real
@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("chunk", [1, 16, 33])
def test_the_real_model_on_each_instruction_set_and_chunk_size(real_model, cold, isa, chunk):
    with Server(real_model, "--cpu-isa", isa, "--max-batch-prefill-tokens", chunk) as server:
        assert probe(server) == cold


def test_the_comparison_fails_if_the_cache_ignores_what_came_before_a_block(small_model, plain, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from lockstep.router.scheduling.sequence import Sequence\n"
        "exact = Sequence.key\n"
        "Sequence.key = lambda self, index, name: exact(self, index, b'')\n"
    )
    first, second = random_ids(16, 1), random_ids(16, 2)
    with Server(small_model, *SMALL_FLAGS, env={"PYTHONPATH": tmp_path}) as broken:
        assert ask(broken, [*first, *second, 9], 4) == ask(plain, [*first, *second, 9], 4)
        assert ask(broken, [*second, *first, 9], 4) != ask(plain, [*second, *first, 9], 4)
