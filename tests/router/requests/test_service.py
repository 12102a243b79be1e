"""The service over a scripted engine, so that each test decides exactly when a token arrives."""

import asyncio
import dataclasses
import math
import struct
import time
from contextlib import closing
from unittest import mock

import pytest

from lockstep.proto.identity import Identity
from lockstep.proto.sampling import RECORD, RECORD_FIELDS, Sampling
from lockstep.proto.settings import BatchLimits, ModelSettings, RouterSettings
from lockstep.router.api.common.logprobs import Logprobs
from lockstep.router.api.openai import chat
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.formats import HERMES
from lockstep.router.chat.reply import Reply, start_chat
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.engine.loaded_weights import LoadedWeights
from lockstep.router.engine.messages import JobFailure, NewTokens, PromptScores
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import GenerationError, InvalidRequest, Overloaded, RequestError, Unavailable
from lockstep.router.http.encoding import json_parts
from lockstep.router.limits import MAX_GRAMMAR_CHARS, MAX_STOP_CHARS
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.reporter import Origin, Reporter
from lockstep.router.requests.caller import Caller
from lockstep.router.requests.request import Request
from lockstep.router.requests.service import Service
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.loading import load_text
from lockstep.router.text.stops import StopMatcher

SETTINGS = RouterSettings(
    instance_id="test", model=ModelSettings(model_id="m", path="."), limits=BatchLimits(max_concurrent_requests=4)
)
INFO = FleetInfo(
    device_type="cpu",
    device_name="cpu",
    dtype="bfloat16",
    identity=Identity(weights="n"),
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
    healthy = True
    loaded = LoadedWeights({})

    def __init__(self):
        self.jobs = {}  # each with how many tokens it has had
        self.outbox = asyncio.Queue()
        self.receive = self.outbox.get

    def submit(self, job):
        self.jobs[job] = 0

    def abort(self, job):
        del self.jobs[job]


class Rig:
    def __init__(self, text, settings=SETTINGS, **info):
        self.fleet, self.metrics, self.tokenizer = ScriptedFleet(), Metrics(), text.tokenizer
        self.metrics.start(100, 100, list)
        self.service = Service(settings, text, self.fleet, dataclasses.replace(INFO, **info), Reporter(self.metrics))
        self._runner = asyncio.Runner()
        self.run = self._runner.run
        self._serving = self._runner.get_loop().create_task(self.service.run())

    def close(self):
        self.run(asyncio.sleep(0))
        self.service.shut_down()
        self._runner.close()

    def open(self):
        return self.service.open(Origin("test", generates=True), Caller())

    async def submit(self, *requests):
        ticket = self.open()
        try:
            await self.service.start(ticket, requests)
        except BaseException as error:
            ticket.error = error if isinstance(error, RequestError) else None
            self.service.close(ticket)
            raise
        return ticket

    def start(self, prompt="Hi", **fields):
        return self.run(self.submit(Request(prompt=prompt, **fields)))

    def job(self, prompt="Hi", **fields):
        return self.start(prompt, **fields).generations[0].job

    def send(self, *messages):
        self.fleet.outbox.put_nowait(messages)
        self.run(asyncio.sleep(0))

    def feed(self, ticket, text, choice=0, per_step=1):
        """As the engine would, which knows of EOS and of the length, and not of stop strings."""
        job, messages = ticket.generations[choice].job, []
        for index, token_id in enumerate(self.tokenizer.encode(text, False)):
            if index % per_step == 0:
                messages.append(NewTokens(job, [], None))
            messages[-1].rows.append((token_id, -1.0, ()))
            self.fleet.jobs[job] += 1
            if self.fleet.jobs[job] == job.max_new_tokens or token_id in job.eos_ids:
                messages[-1].finish_reason = "length" if self.fleet.jobs[job] == job.max_new_tokens else "eos_token"
                break
        self.send(*messages)

    def text(self, ticket):
        return self.run(ticket.finished())[0].text()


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
        ("a b c", {"stop": (" b",), "max_new_tokens": 3}, ("a b", "stop_sequence")),
        (
            "a.b.c.d",
            {"stop": (".",), "keep_stop_text": False, "sampling": Sampling(min_tokens=2)},
            ("a.b", "stop_sequence"),
        ),
        ("a<file_sep>b", {"stop": ("<file_sep>",)}, ("a", "stop_sequence")),
        ("ok<|im_end|>", {"grammar": Grammar("regex", "ok"), "ignore_eos": True}, ("ok", "eos_token")),
    ],
)
@pytest.mark.parametrize("per_step", [1, 3])
def test_how_a_generation_ends(rig, output, fields, expected, per_step):
    ticket = rig.start(**fields)
    rig.feed(ticket, output, per_step=per_step)
    tokens = ticket.generations[0].read()
    assert ("".join(token.released for token in tokens), tokens[-1].finish_reason) == expected
    assert rig.text(ticket) == expected[0]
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
    rig.service.close(drawn)
    wrapped = rig.start(sampling=sampled, seed=-1, choices=2)
    assert [each.seed for each in wrapped.generations] == [2**64 - 1, 1542171258047433]
    assert rig.start(seed=7).seed is None


def test_choices_share_the_prompts_scores_and_wait_for_them(rig):
    ticket = rig.start("one two", prompt_logprobs=True, sampling=Sampling(top_n=2), choices=2)
    scoring, other = ticket.generations
    assert (scoring.job.prompt_logprobs, other.job.prompt_logprobs) == (True, False)
    row = (scoring.job.prompt[1], -2.0, [(rig.tokenizer.token_to_id("Ġday"), -0.5), (-1, 0.0)])
    rig.send(NewTokens(other.job, [row], None))
    assert other.read() == []
    rig.send(PromptScores(scoring.job, [row]))
    assert len(other.read()) == 1
    first, second = other.prompt_tokens(with_top=True)
    assert [(token.text, token.logprob) for token in (first, second, *second.top)] == [
        ("one", None),
        (" two", -2.0),
        (" day", -0.5),
    ]


def test_each_token_is_detokenized_and_matched_once_however_it_is_read(rig):
    ticket = rig.start(stop=("never",), keep_stop_text=False, max_new_tokens=5)
    with (
        mock.patch.object(Detokenizer, "push", autospec=True, side_effect=Detokenizer.push) as decoded,
        mock.patch.object(StopMatcher, "push", autospec=True, side_effect=StopMatcher.push) as matched,
    ):
        rig.feed(ticket, "12345")
        [generation] = ticket.generations
        assert generation.read() == list(generation.tokens()) and generation.text() == "12345"
    assert decoded.call_count == matched.call_count == 5


def test_every_way_out_frees_the_slot_once(rig):
    finished, left, failed, _ = (rig.start() for _ in range(4))
    with pytest.raises(Overloaded):
        rig.start()
    rig.feed(finished, "<|im_end|>")
    rig.send(JobFailure(failed.generations[0].job, GenerationError("lost")))
    with pytest.raises(GenerationError, match="lost"):
        rig.run(failed.finished())
    for ticket in (finished, left, failed):
        rig.service.close(ticket)
    rig.send(NewTokens(left.generations[0].job, [(7, -1.0, ())], "length"))  # it was on its way
    with pytest.raises(Overloaded):
        rig.start(choices=4)
    assert len(rig.start(choices=3).generations) == 3
    for line in ("success 1", 'failure{err="dropped"} 1', 'failure{err="generation"} 1', 'failure{err="overloaded"} 2'):
        assert f"tgi_request_{line}.0" in rig.metrics.render().decode()


def test_a_bug_in_one_requests_output_fails_it_alone(rig):
    broken, sound = rig.start(), rig.start(max_new_tokens=1)
    rig.send(NewTokens(broken.generations[0].job, [("no id", -1.0, ())], None))
    rig.feed(sound, "7")
    assert rig.text(sound) == "7"
    with pytest.raises(GenerationError, match="TypeError"):
        rig.text(broken)


@pytest.mark.parametrize("scored", [False, True])
def test_logits_that_are_not_finite_fail_their_request_alone(rig, scored):
    broken, sound = rig.start("one two", prompt_logprobs=scored), rig.start(max_new_tokens=1)
    job, rows = broken.generations[0].job, [(7, math.nan, ())]
    rig.send(PromptScores(job, rows) if scored else NewTokens(job, rows, None))
    rig.feed(sound, "7")
    assert rig.text(sound) == "7" and not rig.fleet.jobs
    with pytest.raises(GenerationError, match="logits are not finite"):
        rig.text(broken)


def test_a_client_that_leaves_while_tokenizing_frees_its_slots(rig):
    async def scenario():
        task = asyncio.create_task(rig.submit(Request(prompt="word " * 1000, choices=4)))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    rig.run(scenario())
    assert [each.job for each in rig.start(choices=4).generations] == list(rig.fleet.jobs)


def test_a_chat_is_admitted_before_it_is_rendered_and_the_rendering_is_on_its_clock(rig):
    rendering = []

    async def render(*_):
        rendering.append(time.monotonic())
        with pytest.raises(Overloaded):  # the slots are taken by now
            await start_chat(rig.service, rig.open(), conversation, Request())
        return "Hi"

    conversation, ticket = Conversation(messages=[{"role": "user", "content": "Hi"}]), rig.open()
    with mock.patch.object(rig.service.templates, "render", render):
        with pytest.raises(InvalidRequest):
            rig.run(start_chat(rig.service, rig.open(), conversation, Request(max_new_tokens=0)))
        rig.run(start_chat(rig.service, ticket, conversation, Request(choices=4)))
    rig.feed(ticket, "<|im_end|>")
    [rendered_at], generation = rendering, ticket.generations[0]
    assert ticket.summary(generation).first_token_s > generation.first_token_at - rendered_at


def test_tokenizing_has_a_limit(text, monkeypatch):
    monkeypatch.setattr("lockstep.router.limits.MAX_TOKENIZE_TOKENS", 1000)
    with closing(Rig(text, max_input_tokens=100)) as rig:
        assert len(rig.run(rig.service.prompts.tokenize(rig.open(), "7" * 1000, True))) == 1000
        with pytest.raises(InvalidRequest, match="at most 1000 tokens"):
            rig.run(rig.service.prompts.tokenize(rig.open(), "7" * 2_000_000, True))


def test_a_stream_gets_what_piled_up_and_then_the_failure(rig):
    async def read(ticket, texts):
        async for ready in ticket.stream():
            for index, tokens in ready:
                texts[index] += "".join(token.released for token in tokens)

    ticket, texts = rig.start(choices=2), ["", ""]
    rig.feed(ticket, "7" * 200)
    rig.feed(ticket, "123", choice=1)
    rig.send(JobFailure(ticket.generations[1].job, GenerationError("lost")))
    with pytest.raises(GenerationError, match="lost"):
        rig.run(read(ticket, texts))
    assert (texts, rig.fleet.jobs) == (["7" * 200, "123"], {})


def test_the_largest_answer_gives_way_and_the_others_go_on(rig):
    large = rig.run(rig.submit(*(Request(prompt="Hi", max_new_tokens=n) for n in (2000, 9000))))
    small = rig.start(max_new_tokens=1000)
    for choice in range(2):
        rig.feed(large, "7" * 2000, choice)
    reading = large.generations[0].tokens()
    assert next(reading).text == "7"
    rig.service.budget.limit_bytes = rig.service.budget.held_bytes
    rig.feed(small, "8" * 1000)
    assert rig.text(small) == "8" * 1000
    for read in (lambda: list(reading), large.generations[0].text, lambda: rig.text(large)):
        with pytest.raises(Overloaded, match="this was the largest; ask for fewer"):
            read()
    assert not rig.fleet.jobs
    for ticket in (small, large):
        rig.service.close(ticket)
    assert rig.service.budget.held_bytes == 0


@pytest.mark.parametrize("field", ["return_token_ids", "logprobs"])
def test_a_chat_answer_that_gives_way_while_it_is_sent_is_not_merely_shorter(rig, field):
    ticket = rig.start(max_new_tokens=3)
    rig.feed(ticket, "123")
    body = ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}], field: True})
    parts = json_parts(
        chat._ChatChoice(
            Reply(ticket.generations[0], ReplyShape(format=HERMES)), body, Logprobs(rig.tokenizer, 0)
        ).whole()
    )
    next(parts)
    ticket.generations[0].discard(Overloaded())
    with pytest.raises(Overloaded):
        list(parts)


def test_an_answer_is_held_until_its_reader_is_done_and_newcomers_wait_for_that(rig):
    scored = {"prompt": (7,) * 10_000, "prompt_logprobs": True, "max_new_tokens": 1}
    first = rig.start(**scored)
    rig.feed(first, "7")
    rig.service.budget.limit_bytes = 2 * rig.service.budget.held_bytes
    with pytest.raises(Overloaded, match="requests in flight hold"):
        rig.start(**scored)
    with pytest.raises(InvalidRequest, match="fewer choices, tokens or logprobs"):
        rig.start(**scored, sampling=Sampling(top_n=5))
    for small in [rig.start() for _ in range(4)]:  # they pass, and the refusals kept no slot
        rig.service.close(small)
    rig.service.close(first)
    assert rig.job(**scored) in rig.fleet.jobs


def test_draining_refuses_new_work_and_waits_for_the_rest(rig):
    async def begin():
        drain = asyncio.create_task(rig.service.drain())
        await asyncio.sleep(0)
        return drain

    running, drain = rig.start(), rig.run(begin())
    with pytest.raises(Unavailable):
        rig.start()
    assert not drain.done() and not rig.service.healthy
    rig.feed(running, "<|im_end|>")
    rig.run(asyncio.wait([drain]))


def test_what_outlasts_the_drain_gets_an_error(text):
    with closing(Rig(text, dataclasses.replace(SETTINGS, drain_timeout_s=0.01))) as rig:
        ticket = rig.start()
        rig.run(rig.service.drain())
        with pytest.raises(Unavailable, match="shut down"):
            rig.text(ticket)


def test_the_fingerprint_follows_the_bits_and_nothing_else(text):
    def fingerprint(text=text, weights="n", **settings):
        with closing(Rig(text, dataclasses.replace(SETTINGS, **settings), identity=Identity(weights=weights))) as rig:
            return rig.service.fingerprint

    others = [
        fingerprint(weights="m"),
        fingerprint(watermark_delta=3.0),
        fingerprint(sampling_defaults={"top_k": 20}),
        fingerprint(dataclasses.replace(text, identity=Identity())),
    ]
    assert len({fingerprint(), *others}) == 5
    assert fingerprint(num_shards=2, num_replicas=3, instance_id="other", prefix_caching=False) == fingerprint()
