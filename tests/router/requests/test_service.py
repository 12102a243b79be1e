"""The service over a scripted engine, so that each test decides exactly when a token arrives."""

import asyncio
import dataclasses
import math
import struct
from contextlib import closing

import pytest

from lockstep.proto.sampling import RECORD, RECORD_FIELDS, Sampling
from lockstep.proto.settings import BatchLimits, ModelSettings, RouterSettings
from lockstep.router.api.openai import chat
from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.engine.reports import FleetInfo
from lockstep.router.errors import GenerationError, InvalidRequest, Overloaded, Unavailable
from lockstep.router.http.encoding import json_parts
from lockstep.router.limits import MAX_GRAMMAR_CHARS, MAX_STOP_CHARS, MAX_UNREAD_TOKENS
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.observer import Observer
from lockstep.router.requests.request import Grammar, Request
from lockstep.router.requests.service import Service
from lockstep.router.text.loading import load_text
from lockstep.router.text.tokenizer import Pieces

SETTINGS = RouterSettings(
    instance_id="test", model=ModelSettings(model_id="m", path="."), limits=BatchLimits(max_concurrent_requests=4)
)
INFO = FleetInfo(
    device_type="cpu",
    device_name="cpu",
    dtype="bfloat16",
    numerics="n",
    vocab_size=49152,
    sliding_window=None,
    max_input_tokens=50_000,
    max_total_tokens=50_001,
    max_batch_prefill_tokens=512,
    max_batch_total_tokens=60_000,
    max_batch_size=4,
)


class ScriptedFleet:
    max_jobs = 4

    def __init__(self):
        self.jobs = set()

    def submit(self, job):
        self.jobs.add(job)

    def release(self, job):
        self.jobs.remove(job)

    async def healthy(self):
        return True


class Rig:
    def __init__(self, text, settings=SETTINGS, **info):
        self.fleet, self.metrics, self.tokenizer = ScriptedFleet(), Metrics(), text.tokenizer
        self.metrics.start(100, 100, list)
        self.service = Service(settings, text, self.fleet, dataclasses.replace(INFO, **info), Observer(self.metrics))
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def close(self):
        self.service.close()
        self._runner.close()

    def start(self, prompt="Hi", **fields):
        return self.run(self.service.start([Request(prompt=prompt, **fields)]))[0]

    def feed(self, generation, text):
        any(generation.job.on_token(token_id, -1.0, ()) for token_id in self.tokenizer.encode(text, False))

    def answer(self, text, **fields):
        generation = self.start(**fields)
        self.feed(generation, text)
        outputs = list(self.run(generation.finished()).transcript.outputs())
        return "".join(output.text for output in outputs), outputs[-1].finish_reason


@pytest.fixture(scope="module")
def text(real_model):
    return load_text(real_model)


@pytest.fixture
def rig(text):
    with closing(Rig(text)) as rig:
        yield rig


@pytest.mark.parametrize(
    ("output", "fields", "expected"),
    [
        ("red green<|im_end|> blue", {}, ("red green", "eos_token")),
        ("red<|im_end|>", {"max_new_tokens": 2}, ("red", "length")),
        ("red<|im_end|> blue", {"max_new_tokens": 3, "ignore_eos": True}, ("red blue", "length")),
        ("a<|im_start|>b<|im_end|>", {"keep_special_text": True}, ("a<|im_start|>b", "eos_token")),
        ("a🦜", {"max_new_tokens": 2}, ("a", "length")),
        ("in Paris now", {"stop": ("ari",)}, ("in Paris", "stop_sequence")),
        ("in Paris now", {"stop": ("ari",), "keep_stop_text": False}, ("in P", "stop_sequence")),
        ("red green blue pink", {"stop": ("green blue",), "keep_stop_text": False}, ("red ", "stop_sequence")),
        ("red green<|im_end|>", {"stop": ("green black",), "keep_stop_text": False}, ("red green", "eos_token")),
        ("red green", {"stop": ("green b",), "keep_stop_text": False, "max_new_tokens": 2}, ("red green", "length")),
        ("red green", {"stop": ("een",), "keep_stop_text": False, "max_new_tokens": 2}, ("red gr", "length")),
        ("a<|im_start|>user b", {"stop": ("<|im_start|>user",), "keep_stop_text": False}, ("a", "stop_sequence")),
        ("a<file_sep>b", {"stop": ("<file_sep>",)}, ("a", "stop_sequence")),
        ("ok<|im_end|>", {"grammar": Grammar("regex", "ok"), "ignore_eos": True}, ("ok", "eos_token")),
    ],
)
def test_how_a_generation_ends(rig, output, fields, expected):
    assert rig.answer(output, **fields) == expected
    assert not rig.fleet.jobs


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
        rig.run(rig.service.start([good, dataclasses.replace(good, **fields)]))
    assert not rig.fleet.jobs
    assert len(rig.run(rig.service.start([good] * 4))) == 4


@pytest.mark.parametrize(("small", "large"), [(1e-30, 2**31), (5e-324, 1e308), (1e-46, 10**400)])
def test_extreme_values_survive_32_bits(rig, small, large):
    for value in (small, large):
        asked = Sampling(temperature=value, repetition_penalty=value, top_p=small, typical_p=small, top_k=int(large))
        record = dict(zip(RECORD_FIELDS, RECORD.unpack(rig.start(sampling=asked).job.sampling.record), strict=True))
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
            assert rig.start("7" * prompt, max_new_tokens=wanted).job.max_new_tokens == expected
        else:
            with pytest.raises(InvalidRequest, match=expected):
                rig.start("7" * prompt, max_new_tokens=wanted)


def test_seeds(rig):
    sampled = Sampling(temperature=1.0)
    assert rig.start(sampling=sampled).seed != rig.start(sampling=sampled).seed
    assert rig.start(sampling=sampled, seed=-1).job.sampling.seed == 2**64 - 1
    assert rig.start(seed=7).seed is None


def test_prompt_tokens_carry_their_scores(rig):
    generation = rig.start("one two", prompt_logprobs=True, sampling=Sampling(top_n=2))
    generation.job.scores.append(-2.0, [(rig.tokenizer.token_to_id("Ġday"), -0.5)])
    first, second = generation.transcript.prompt_tokens()
    assert [(token.text, token.logprob) for token in (first, second, *second.top)] == [
        ("one", None),
        (" two", -2.0),
        (" day", -0.5),
    ]


def test_every_way_out_frees_the_slot_once(rig):
    generations = [rig.start() for _ in range(4)]
    with pytest.raises(Overloaded):
        rig.start()
    finished, left, failed, _ = generations
    rig.feed(finished, "<|im_end|>")
    left.close()
    failed.job.on_error(GenerationError("lost"))
    for generation in (finished, left, failed):
        generation.close()
    with pytest.raises(GenerationError, match="lost"):
        rig.run(failed.finished())
    with pytest.raises(Overloaded):
        rig.run(rig.service.start([Request(prompt="Hi")] * 4))
    assert len(rig.run(rig.service.start([Request(prompt="Hi")] * 3))) == 3
    for line in ("success 1", 'failure{err="dropped"} 1', 'failure{err="generation"} 1', 'failure{err="overloaded"} 2'):
        assert f"tgi_request_{line}.0" in rig.metrics.render().decode()


def test_a_client_that_leaves_while_tokenizing_frees_its_slots(rig):
    async def scenario():
        task = asyncio.create_task(rig.service.start([Request(prompt="word " * 1000)] * 4))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return await rig.service.start([Request(prompt="Hi")] * 4)

    assert {generation.job for generation in rig.run(scenario())} == rig.fleet.jobs


def test_waiting_text_is_bounded(rig, monkeypatch):
    async def scenario():
        return await asyncio.gather(*(rig.service.tokenize("7" * 1000) for _ in range(3)), return_exceptions=True)

    monkeypatch.setattr("lockstep.router.requests.service.MAX_WAITING_TEXT_CHARS", 2000)
    for _ in range(2):
        assert [type(result) for result in rig.run(scenario())] == [Pieces, Pieces, Overloaded]


def test_tokenizing_has_a_limit(text, monkeypatch):
    monkeypatch.setattr("lockstep.router.requests.service.MAX_TOKENIZE_TOKENS", 1000)
    with closing(Rig(text, max_input_tokens=100)) as rig:
        assert len(rig.run(rig.service.tokenize("7" * 1000))) == 1000
        with pytest.raises(InvalidRequest, match="at most 1000 tokens"):
            rig.run(rig.service.tokenize("7" * 2_000_000))


def test_a_stream_gets_what_piled_up_until_its_reader_stalls(rig):
    async def scenario():
        streamed, collected = await rig.service.start([Request(prompt="Hi", max_new_tokens=MAX_UNREAD_TOKENS + 9)] * 2)
        stream = aiter(streamed)
        rig.feed(streamed, "123")
        assert [output.text for output in await anext(stream)] == ["1", "2", "3"]
        for generation in (streamed, collected):
            rig.feed(generation, "7" * (MAX_UNREAD_TOKENS + 9))
        with pytest.raises(GenerationError, match="behind"):
            await anext(stream)
        assert (await collected.finished()).transcript.text() == "7" * (MAX_UNREAD_TOKENS + 9)

    rig.run(scenario())
    assert not rig.fleet.jobs


def test_the_largest_answer_gives_way_and_the_others_go_on(rig):
    large = rig.run(rig.service.start([Request(prompt="Hi", max_new_tokens=n) for n in (2000, 9000)]))
    small = rig.start(max_new_tokens=1000)
    for generation in large:
        rig.feed(generation, "7" * 2000)
    reading = large[0].transcript.outputs()
    assert next(reading).text == "7"
    rig.service.ledger.limit_bytes = rig.service.ledger.held_bytes
    rig.feed(small, "8" * 1000)
    assert rig.run(small.finished()).transcript.text() == "8" * 1000
    for read in (lambda: list(reading), lambda: rig.run(large[1].finished())):
        with pytest.raises(Overloaded, match="this was the largest; ask for fewer"):
            read()
    small.close()
    assert (rig.service.ledger.held_bytes, rig.fleet.jobs) == (0, set())


@pytest.mark.parametrize("field", ["return_token_ids", "logprobs"])
def test_a_chat_answer_that_gives_way_while_it_is_sent_is_not_merely_shorter(rig, field):
    generation = rig.start(max_new_tokens=3)
    rig.feed(generation, "123")
    body = ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}], field: True})
    parts = json_parts(chat._Choice(0, body, rig.tokenizer, None).whole(generation.transcript))
    next(parts)
    generation.transcript.discard(Overloaded())
    with pytest.raises(Overloaded):
        list(parts)


def test_an_answer_is_held_until_its_reader_is_done_and_newcomers_wait_for_that(rig):
    scored = {"prompt": (7,) * 10_000, "prompt_logprobs": True, "max_new_tokens": 1}
    first = rig.start(**scored)
    rig.feed(first, "7")
    rig.service.ledger.limit_bytes = 2 * rig.service.ledger.held_bytes
    with pytest.raises(Overloaded, match="requests in flight hold"):
        rig.start(**scored)
    with pytest.raises(InvalidRequest, match="fewer choices, tokens or logprobs"):
        rig.start(**scored, sampling=Sampling(top_n=5))
    for small in [rig.start() for _ in range(4)]:  # they pass, and the refusals kept no slot
        small.close()
    first.close()
    assert rig.start(**scored).job in rig.fleet.jobs


def test_draining_refuses_new_work_and_waits_for_the_rest(rig):
    async def scenario():
        [running] = await rig.service.start([Request(prompt="Hi")])
        drain = asyncio.create_task(rig.service.drain())
        await asyncio.sleep(0)
        with pytest.raises(Unavailable):
            await rig.service.start([Request(prompt="Hi")])
        assert not drain.done() and not await rig.service.healthy()
        rig.feed(running, "<|im_end|>")
        await drain

    rig.run(scenario())


def test_what_outlasts_the_drain_gets_an_error(text):
    with closing(Rig(text, dataclasses.replace(SETTINGS, drain_timeout_s=0.01))) as rig:
        generation = rig.start()
        rig.run(rig.service.drain())
        with pytest.raises(Unavailable, match="shut down"):
            rig.run(generation.finished())


def test_the_fingerprint_follows_the_bits_and_nothing_else(text):
    def fingerprint(text=text, numerics="n", **settings):
        with closing(Rig(text, dataclasses.replace(SETTINGS, **settings), numerics=numerics)) as rig:
            return rig.service.fingerprint

    others = [
        fingerprint(numerics="m"),
        fingerprint(watermark_delta=3.0),
        fingerprint(dataclasses.replace(text, digest="")),
    ]
    assert len({fingerprint(), *others}) == 4
    assert fingerprint(num_shards=2, num_replicas=3, instance_id="other", prefix_caching=False) == fingerprint()
