"""The pace and a scheduler against devices whose true costs are known here, and to neither of them."""

import random
from dataclasses import dataclass, replace

import pytest

from lockstep.proto.sampling import Sampling
from lockstep.router.engine.pace import Pace
from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.pictures import Pictures
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.row_store import RowStore
from lockstep.router.scheduling.scheduler import Policy, Scheduler
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import Speculator
from lockstep.router.scheduling.tower import Tower
from tests.router.engine.towers import lay_out, unit_of


@dataclass(frozen=True)
class Device:
    kind: str
    rate: float  # prompt tokens a second, with no context
    free_rows: int
    doubling_context: int  # at which attention costs as much as the rest
    logits: float  # against a token
    step_timeout_s: float
    step_tokens: int = 512
    stage_s: float = 0.0  # of its tower, for any unit

    def seconds(self, step):
        keys = sum(max(chunk.length, 8) * (chunk.start + chunk.length / 2) for chunk in step.chunks)
        rows = max(len(step.token_ids), self.free_rows) + self.logits * step.result_rows
        tower_s = self.stage_s * sum(len(each.stages) for each in step.encodes)
        launches_s = 0.022 if self.kind == "cuda" and len(step.token_ids) > 512 else 0  # past the largest graph
        return max(launches_s, (rows + keys / self.doubling_context) / self.rate) + tower_s


DEVICES = {
    "tiny on a CPU": Device("cpu", 60_000, 30, 100, 30, step_timeout_s=1),
    "tiny in large steps": Device("cpu", 60_000, 30, 100, 1, step_timeout_s=1, step_tokens=4096),
    "135M on a CPU": Device("cpu", 450, 12, 1500, 0.3, step_timeout_s=2),
    "8B on a CPU": Device("cpu", 40, 12, 14_000, 0.07, step_timeout_s=20),
    "8B on an H100": Device("cuda", 40_000, 250, 20_000, 0.07, step_timeout_s=1, step_tokens=4096),
    "0.6B on an H100": Device("cuda", 400_000, 600, 2500, 0.35, step_timeout_s=1, step_tokens=4096),
}


class Replica:
    def __init__(self, device, **options):
        self.device, self.random = device, random.Random(0)
        self.pace = Pace(
            device.kind, device.rate, device.free_rows, device.step_tokens, device.step_timeout_s, **options
        )
        cache = Cache(BlockPool(20_000))
        self.scheduler = Scheduler(
            cache,
            Policy(max_step_tokens=device.step_tokens, max_sequences=64),
            Speculator(cache),
            Tower(RowStore(200), 14),
        )

    def tokens(self, count):
        return self.random.choices(range(1000), k=count)

    def add(self, prompt, count=1, **options):
        sequence = Sequence(prompt, len(prompt) + count, Sampling(), **options)
        self.scheduler.add(sequence)
        return sequence

    def serve(self, prompt, **options):
        """The seconds of each step up to its first token."""
        sequence, times = self.add(prompt, **options), []
        while len(sequence.tokens) == len(prompt):
            step = self.scheduler.plan(self.pace.budget)
            self.scheduler.commit([0] * step.result_rows)
            times.append(self.device.seconds(step))
            if step.prefills:
                self.pace.observe(step, times[-1] * self.random.uniform(0.85, 1.15))
        self.scheduler.release(sequence)
        return times


@pytest.fixture(params=DEVICES)
def replica(request):
    return Replica(DEVICES[request.param])


def test_no_step_comes_near_its_deadline_whatever_came_before(replica):
    document = replica.tokens(20_000)
    times = replica.serve(document)
    for length in [5, 40, 100, 300] * 10:
        times += replica.serve(replica.tokens(length))
    times += replica.serve(document + replica.tokens(4000))
    times += replica.serve(replica.tokens(2000), unscored=range(1999))
    assert max(times) < replica.device.step_timeout_s / 2


def test_a_prompt_alone_takes_hardly_longer_than_in_one_piece(replica):
    replica.serve(replica.tokens(8000))  # a new replica's first steps are smaller
    whole = Step(0, [Chunk(None, 0, 20_000, 1)], token_ids=[0] * 20_000)
    assert sum(replica.serve(replica.tokens(20_000))) < 1.1 * replica.device.seconds(whole)


@pytest.mark.parametrize(("name", "pause_s"), [("135M on a CPU", 0.5), ("8B on an H100", 0.05)])
def test_streams_pause_about_as_long_at_any_context(name, pause_s):
    replica = Replica(DEVICES[name])
    replica.add(replica.tokens(10), 10_000)
    *times, _ = replica.serve(replica.tokens(8000 if replica.device.kind == "cpu" else 100_000))[1:]
    assert pause_s * 0.7 < min(times) <= max(times) < pause_s * 1.4


@pytest.mark.parametrize("error", [1 / 3, 1, 3])
def test_streams_pause_as_long_for_the_tower_though_warm_up_misjudged_it(error):
    replica = Replica(replace(DEVICES["135M on a CPU"], stage_s=0.06), stage_seconds=(error * 0.06 / 64, 0))
    replica.add(replica.tokens(10), 10_000)
    prompt, pictures = lay_out([unit_of(colour, 8, 8) for colour in range(30)])
    times = replica.serve(prompt, pictures=Pictures(pictures))[10:-1]
    assert 0.5 * 0.6 < min(times) <= max(times) < 0.5 * 1.4


def step_of(tokens, prompt):
    chunks = [Chunk(None, 0, tokens, 1)]
    return Step(0, chunks, chunks if prompt else [], [0] * tokens)


def test_a_busy_machine_shrinks_the_chunks_at_once():
    pace = Pace("cpu", 450, 12, 512, step_timeout_s=120)
    assert pace.budget.beside_streams == 225
    pace.observe(step_of(3, prompt=True), 1.0)  # too small to say anything
    assert pace.budget.beside_streams == 225
    pace.observe(step_of(225, prompt=True), 1.0)
    assert 110 < pace.budget.beside_streams < 120


def test_the_chunks_recover_from_a_step_that_was_held_up():
    replica = Replica(DEVICES["8B on an H100"])
    replica.pace.observe(step_of(2000, prompt=True), 60.0)
    assert replica.pace.budget.alone == 500
    replica.serve(replica.tokens(20_000))
    assert replica.pace.budget.beside_streams > 1500


def test_the_next_step_is_planned_at_once_late_or_not_ahead_at_all():
    cpu, gpu = Pace("cpu", 450, 12, 512, 120), Pace("cuda", 40_000, 128, 4096, 120)
    assert cpu.look_ahead_after(step_of(8, prompt=False), arrivals_likely=False) == 0
    assert 0 < cpu.look_ahead_after(step_of(8, prompt=False), arrivals_likely=True) < 12 / 450
    assert cpu.look_ahead_after(step_of(224, prompt=True), arrivals_likely=True) is None
    assert gpu.look_ahead_after(step_of(256, prompt=True), arrivals_likely=True) == 0
