"""`min_tokens` changes a sequence's logit biases partway, which no schedule may show."""

import pytest

from tests.promise.answers import SEEDED, SMALL_FLAGS, body_for, random_ids, write_small_model
from tests.support.server import Server

EOS = 2
PROMPT = random_ids(20, seed=1)
COUNTS = range(0, 60, 3)
# Until it may end, it repeats one token, so drafts are kept.
EAGER_TO_END = {"ignore_eos": False, "logit_bias": {EOS: 100, 150: 30}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def plain(model):
    with Server(model, *SMALL_FLAGS, "--speculate", 0) as server:
        yield server


def choices(server, prompts, **options):
    response = server.post("/v1/completions", body_for(prompts, 64, EAGER_TO_END | options))
    assert response.status_code == 200, response.text
    return [(choice["token_ids"], choice["logprobs"]) for choice in response.json()["choices"]]


@pytest.mark.parametrize("sampling", [{}, SEEDED])
def test_the_end_comes_at_the_same_token_with_drafts_and_after_preemption(model, plain, sampling):
    expected = {count: choices(plain, PROMPT, min_tokens=count, **sampling) for count in COUNTS}
    assert all(ids.index(EOS) == count for count, ((ids, _),) in expected.items())
    with Server(model, *SMALL_FLAGS, "--speculate", 5, "--max-batch-total-tokens", 128) as server:
        assert {count: choices(server, PROMPT, min_tokens=count, **sampling) for count in COUNTS} == expected
        assert choices(server, [PROMPT] * 4, min_tokens=57, **sampling) == expected[57] * 4
        assert server.metric("lockstep_accepted_draft_tokens_total") > 0
        assert server.metric("lockstep_preemptions_total") > 0


def test_a_grammar_that_is_complete_ends_the_answer_sooner(plain):
    ((ids, _),) = choices(plain, PROMPT, min_tokens=30, response_format={"type": "regex", "value": "[0-9]{2,5}"})
    assert ids.index(EOS) == 5


def test_the_end_token_takes_one_place_among_the_biases(plain):
    others = dict.fromkeys(range(EOS + 1, 300), 0.5) | {0: 0.5, 1: 0.5}
    ((ids, _),) = choices(plain, PROMPT, min_tokens=5, logit_bias=others | {EOS: 100})
    assert ids.index(EOS) == 5
