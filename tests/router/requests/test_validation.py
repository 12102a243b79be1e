"""Which requests are refused, and what the others' jobs hold."""

import dataclasses
import math
import struct
from contextlib import closing

import pytest

from lockstep.proto.sampling import RECORD, RECORD_FIELDS, Sampling
from lockstep.router.errors import InvalidRequest
from lockstep.router.limits import MAX_GRAMMAR_CHARS, MAX_STOP_CHARS
from lockstep.router.requests.request import Request
from lockstep.router.text.grammar import Grammar
from tests.router.requests.rig import Rig

SAMPLING_FIELDS = ("temperature", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"sampling": Sampling(**{name: bad})}, name)
            for name in SAMPLING_FIELDS
            for bad in (math.nan, math.inf, -3)
        ),
        ({"sampling": Sampling(count_penalty=2.5)}, "frequency_penalty"),
        ({"sampling": Sampling(top_k=-1)}, "top_k"),
        ({"sampling": Sampling(top_n=6)}, "<= 5. Given: 6"),
        ({"sampling": Sampling(logit_bias=((49152, 1.0),))}, "token id 49152"),
        ({"sampling": Sampling(logit_bias=((1, math.nan),))}, "logit_bias"),
        ({"sampling": Sampling(logit_bias=((1, 1.0),) * 301)}, "up to 300"),
        ({"seed": 2**64}, "seed"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"truncate": 0}, "truncate"),
        ({"truncate": 10**5000}, "beyond 64 bits"),
        ({"stop": ("a",) * 5}, "up to 4 stop sequences. Given: 5"),
        ({"stop": ("",)}, "stop"),
        ({"stop": ("a" * (MAX_STOP_CHARS + 1),)}, "stop"),
        ({"prompt": ""}, "cannot be empty"),
        ({"prompt": "\x04"}, "no tokens"),  # this vocabulary lacks the byte
        ({"prompt": "a\ud83d"}, "character 1 is a lone surrogate"),
        ({"prompt": (5, -1)}, "token id -1"),
        ({"prompt": (5, 2**40)}, "token id 1099511627776"),
        ({"prompt": "7 " * 700_000}, "Given: at least"),
        ({"grammar": Grammar("regex", "a" * (MAX_GRAMMAR_CHARS + 1))}, "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_and_nothing_is_admitted(rig, fields, message):
    good = Request(prompt="Hi")
    with pytest.raises(InvalidRequest, match=message):
        rig.run(rig.submit(good, dataclasses.replace(good, **fields)))
    assert not rig.fleet.jobs
    assert len(rig.start(choices=4).generations) == 4


@pytest.mark.parametrize(("small", "large"), [(1e-30, 2**31), (5e-324, 1e308), (1e-46, 10**400)])
def test_extreme_values_survive_32_bits(rig, small, large):
    for value in (small, large):
        asked = Sampling(temperature=value, repetition_penalty=value, top_p=small, typical_p=small, top_k=int(large))
        record = dict(zip(RECORD_FIELDS, RECORD.unpack(rig.job(sampling=asked).sampling.record), strict=True))
        assert record["top_k"] == 0
        assert all(1e-37 < record[name] < 1e37 for name in ("temperature", "repetition_penalty", "top_p", "typical_p"))
        struct.pack("<f", 2e30 / record["temperature"])  # raises if the widest gap between logits overflows


@pytest.mark.parametrize(
    ("total", "prompt", "wanted", "expected"),
    [
        (64, 63, 1, 1),
        (64, 63, 2, "must be <= 64. Given: 63 `inputs` tokens and 2 `max_new_tokens`"),
        (64, 64, 1, "must be <= 64. Given: 64 `inputs` tokens and 1 `max_new_tokens`"),
        (64, 64, None, "less than 63 tokens. Given: 64"),
        (64, 60, None, 4),
        (2048, 10, 1500, 1500),
        (2048, 1024, 10**30, 1024),
        (2048, 1025, 1024, "must be <= 2048"),
    ],
)
def test_length_limits(text, total, prompt, wanted, expected):
    with closing(Rig(text, max_total_tokens=total, max_input_tokens=total - 1)) as rig:
        if isinstance(expected, int):
            assert rig.job("7" * prompt, max_new_tokens=wanted).max_new_tokens == expected
        else:
            with pytest.raises(InvalidRequest, match=expected):
                rig.start("7" * prompt, max_new_tokens=wanted)


def test_seeds(rig):
    sampled = Sampling(temperature=1.0)
    drawn = rig.start(sampling=sampled, choices=2)
    first, second = (generation.seed for generation in drawn.generations)
    assert first == drawn.seed != second and max(first, second) < 2**53
    assert drawn.seed != rig.start(sampling=sampled).seed
    rig.streams.close(drawn)
    wrapped = rig.start(sampling=sampled, seed=-1, choices=2)
    assert [each.seed for each in wrapped.generations] == [2**64 - 1, 1542171258047433]
    assert rig.start(seed=7).seed is None


def test_tokenizing_has_a_limit(text, monkeypatch):
    monkeypatch.setattr("lockstep.router.limits.MAX_TOKENIZE_TOKENS", 1000)
    with closing(Rig(text, max_input_tokens=100)) as rig:
        assert len(rig.run(rig.parts.prompts.tokenize(rig.open(), "7" * 1000, True))) == 1000
        with pytest.raises(InvalidRequest, match="at most 1000 tokens"):
            rig.run(rig.parts.prompts.tokenize(rig.open(), "7" * 2_000_000, True))
