"""Mixed traffic on 2 replicas of 2 shards, while ranks and helpers are killed and stopped and the log goes unread.
All the while an adapter is replaced under clients that hang up.

SOAK_SECONDS sets the long form's length. Nothing here depends on speed: a slow machine runs longer, until every kind of
request and fault has been seen.
"""

import gc
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from random import Random

import psutil
import pytest

from tests.promise.answers import add_mtp_head, fingerprint, kept_drafts, wait_for_drafts
from tests.soak import swaps, traffic
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMOLLM_VOCAB_SIZE
from tests.support.families import write_family
from tests.support.server import Server, is_running, wait_until

CLIENTS = 8
SLOTS = 8  # a replica
STEP_TIMEOUT_S = 8
FLAGS = [
    *("--num-replicas", 2, "--num-shard", 2, "--threads", 1, "--grpc-port", 0, "--speculate", 3),
    *("--max-concurrent-requests", SLOTS, "--step-timeout", STEP_TIMEOUT_S, "--max-batch-prefill-tokens", 64),
    *("--max-total-tokens", 640, "--max-batch-total-tokens", 640),  # so that blocks run out
]
FAULTS = ["kill", "stop", "pause", "kill helpers", "stop helpers", "stall log"]
MAX_HELPERS = 4
MIN_SWAPS = 20
SPARE_THREADS = 8  # pools start their threads on demand
SPARE_MEMORY_BYTES = 48 << 20


class Left(Exception):
    """The client hung up on purpose."""


class Soak:
    def __init__(self, server, cases):
        self.server = server
        self.cases = cases
        self.expected = {case: self.alone(case) for case in cases}
        self.counts = Counter()
        self.faults = Counter()
        self.slowest_health_s = 0.0
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._workers = []

    def alone(self, case):
        def attempt():
            with suppress(traffic.Refused):  # on a starved machine, a healthy replica can miss its step deadline
                return [case.ask(self.server, lambda: None)]

        return wait_until(attempt, "a lone answer")[0]

    def run(self, seed, meanwhile):
        """Keeps up the traffic for as long as `meanwhile` runs."""
        self._done.clear()
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            self._workers = [pool.submit(self._client, Random(f"{seed} {index}")) for index in range(CLIENTS)]
            self._workers += [pool.submit(self._probe), pool.submit(self._trainer, Random(f"{seed} trainer"))]
            try:
                meanwhile()
            finally:
                self._done.set()
        self._raise_findings()
        gc.collect()  # a refusal that came through a future is in a cycle, which keeps its connection open

    def wait_for(self, condition, what):
        wait_until(lambda: self._raise_findings() or condition() or time.sleep(0.25), what)

    def wait_for_every_outcome(self):
        wanted = {f"answered {case.kind}" for case in self.cases} | {"invalid", "left", "refused overloaded", "swapped"}
        self.wait_for(lambda: all(self.counts[outcome] for outcome in wanted), "every kind of request")

    def disturb(self, random, seconds):
        """One fault at a time, each kind at least once."""
        deadline = time.monotonic() + seconds
        plan = random.sample(FAULTS, len(FAULTS))
        while plan or time.monotonic() < deadline:
            time.sleep(random.uniform(1, 3))
            self._raise_findings()
            if plan or time.monotonic() + 2 * STEP_TIMEOUT_S < deadline:
                self._fault(plan.pop() if plan else random.choice(FAULTS), random)
        self.wait_for_every_outcome()
        self.wait_for_swaps(MIN_SWAPS)

    def wait_for_swaps(self, count):
        for done in range(self.counts["swapped"], count):
            self.wait_for(lambda done=done: self.counts["swapped"] > done, "an adapter swap")

    def _fault(self, kind, random):
        if kind == "stall log":
            with self.server.log_unread():
                self._wait_for_more_answers("while the log is stalled")
        elif kind.endswith("helpers"):
            self._disturb_helpers(psutil.Process.kill if kind == "kill helpers" else psutil.Process.suspend)
        else:
            self._disturb_rank(kind, random)
        self.faults[kind] += 1

    def _wait_for_more_answers(self, when):
        answers = self._answers()
        self.wait_for(lambda: self._answers() > answers + 2 * CLIENTS, f"answers {when}")

    def _answers(self):
        with self._lock:
            return sum(count for outcome, count in self.counts.items() if outcome.startswith("answered"))

    def _disturb_helpers(self, signal):
        """All at once, busy or idle. No request may fail for it."""
        helpers = wait_until(self._helpers, "a helper of each kind")
        for helper in chain(*helpers):
            with suppress(psutil.NoSuchProcess):
                signal(helper)
        # One that is idle is replaced only at its next call, which may never come.
        self.wait_for(lambda: not any(all(each.is_running() for each in kind) for kind in helpers), "new helpers")
        self._wait_for_more_answers("from the new helpers")  # or the next fault could hit the same calls as they start

    def _helpers(self):
        """Those for templates and those for grammars; None while either kind is being replaced."""
        templates, grammars = [], []
        for child in psutil.Process(self.server.router_pid()).children():
            with suppress(psutil.NoSuchProcess):
                if "sandbox_worker" in (words := " ".join(child.cmdline()[1:])):
                    (grammars if "grammar" in words else templates).append(child)
        return (templates, grammars) if templates and grammars else None

    def _disturb_rank(self, kind, random):
        self.wait_for(lambda: self.server.metric("lockstep_replica_up") == 2, "both replicas")
        losses = self.server.metric("lockstep_replica_losses_total")
        pid = random.choice(wait_until(self.server.shard_pids, "a rank"))
        with suppress(psutil.NoSuchProcess):
            rank = psutil.Process(pid)
            rank.kill() if kind == "kill" else rank.suspend()
            if kind == "pause":
                time.sleep(random.uniform(0.1, 1))
                rank.resume()
        if kind != "pause":
            self.wait_for(lambda: not is_running(pid), f"the end of the rank that got a {kind}")
            self.wait_for(lambda: self.server.metric("lockstep_replica_losses_total") > losses, "the loss")

    def _client(self, random):
        while not self._done.is_set():
            draw = random.random()
            if draw < 0.05:
                traffic.send_invalid(self.server, random)
                self._count("invalid")
            elif draw < 0.10:
                traffic.send_and_leave(self.server, random, lambda: time.sleep(random.uniform(0, 0.05)))
                self._count("left")
            elif draw < 0.11:
                with ThreadPoolExecutor(3 * SLOTS) as burst:
                    list(burst.map(self._ask, random.choices(self.cases, k=3 * SLOTS)))
            else:
                self._ask(random.choice(self.cases), _pace(random))

    def _ask(self, case, pace=lambda: None):
        try:
            answer = case.ask(self.server, pace)
        except Left:
            self._count("left")
        except traffic.Refused as refusal:
            self._count(f"refused {refusal}")
            time.sleep(0.1)
        else:
            self._count(f"answered {case.kind}")
            assert answer == self.expected[case], f"an answer differs: {case.kind}"

    def _trainer(self, random):
        while not self._done.is_set():
            try:
                expected, answer = swaps.swap(self.server, random, *random.sample(traffic.ADAPTERS, 2))
            except traffic.Refused:
                time.sleep(0.1)
            else:
                self._count("swapped")
                assert answer == expected, "an answer differs: after an adapter swap"

    def _probe(self):
        while not self._done.wait(0.25):
            response = self.server.get("/health")
            assert response.status_code in (200, 503)
            self.slowest_health_s = max(self.slowest_health_s, response.elapsed.total_seconds())

    def _count(self, outcome):
        with self._lock:
            self.counts[outcome] += 1

    def _raise_findings(self):
        for worker in self._workers:
            if worker.done():
                worker.result()


def _pace(random):
    def leave():
        if random.random() < 0.2:
            raise Left

    return random.choices([lambda: None, lambda: time.sleep(0.02), leave], weights=[7, 1, 2])[0]


def at_rest(server, run_root):
    """What the launch holds once it has no work and both replicas are up; None before that."""
    busy = ("tgi_queue_size", "tgi_batch_current_size", "lockstep_kv_used_blocks", "lockstep_held_bytes")
    if server.metric("lockstep_replica_up") < 2 or any(map(server.metric, busy)):
        return None
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(server.process.pid)
        lasting = [launcher, psutil.Process(server.router_pid())]
        helpers = lasting[1].children()  # they start on demand, and each has a socket
        assert len(helpers) <= MAX_HELPERS
        return {
            "processes": len(launcher.children(recursive=True)) - len(helpers),
            "descriptors": sum(process.num_fds() for process in lasting) - len(helpers),
            "of them, TCP sockets": len(lasting[1].net_connections("tcp")),
            "threads": sum(process.num_threads() for process in lasting),
            "files": sum(len(folders) + len(files) for _, folders, files in os.walk(run_root)),
            "router and launcher bytes": sum(process.memory_info().rss for process in lasting),
            "largest helper bytes": max((helper.memory_info().rss for helper in helpers), default=0),
            "largest shard bytes": max(psutil.Process(pid).memory_info().rss for pid in server.shard_pids()),
        }


def leaks(before, after):
    spare = {name: SPARE_MEMORY_BYTES for name in before if name.endswith("bytes")} | {"threads": SPARE_THREADS}
    return {name: after[name] - before[name] for name in before if after[name] > before[name] + spare.get(name, 0)}


def settle(server, run_root, before):
    """Closing takes a moment, so a leak is what is still there at a generous deadline."""
    deadline = time.monotonic() + 120
    while True:
        after = wait_until(lambda: at_rest(server, run_root), "no held block or sequence, and both replicas")
        if not leaks(before, after) or time.monotonic() > deadline:
            return after
        time.sleep(0.2)


@pytest.fixture
def drafter():
    return "self"


@pytest.fixture
def launch(tiny_model, tmp_path_factory, drafter):
    """The model and the flags, but for the drafter's."""
    folder, model = tmp_path_factory.mktemp("adapters"), tiny_model
    if drafter == "mtp":
        sizes = {"vocab_size": SMOLLM_VOCAB_SIZE, "max_position_embeddings": 2048}
        model = add_mtp_head(write_family(tmp_path_factory.mktemp("mtp"), "qwen3_5_text", **sizes))
        for file in tiny_model.glob("tokenizer*"):
            shutil.copyfile(file, model / file.name)
    for name in traffic.ADAPTERS:
        write_adapter(folder / name, model)
    listed = ",".join(f"{name}={folder / name}" for name in traffic.ADAPTERS)
    return model, *FLAGS, "--update-dir", folder, "--lora-adapters", listed


def soak(launch, drafter, seconds, num_cases):
    random = Random(2024)
    cases = traffic.catalogue(random, num_cases)
    with Server(*launch, "--num-replicas", 1, "--num-shard", 1, "--speculate", 0) as server:
        plain, identity = Soak(server, cases), fingerprint(server)
    drafting = ("--draft-model", launch[0] if drafter == "model" else drafter)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as run_root,  # short, for the sockets under it
        Server(*launch, *drafting, "--shard-uds-path", f"{run_root}/run") as server,
    ):
        wait_for_drafts(server, drafter)
        drafts_before = kept_drafts(server, drafter)
        run = Soak(server, cases)
        assert run.expected == plain.expected and fingerprint(server) == identity
        run.run("warm-up", run.wait_for_every_outcome)
        before = wait_until(lambda: at_rest(server, run_root), "rest after the warm-up")
        run.counts.clear()
        began = time.monotonic()
        run.run("soak", lambda: run.disturb(random, seconds))
        elapsed_s = time.monotonic() - began
        after = settle(server, run_root, before)
        report(run, elapsed_s, before, after)

        assert not leaks(before, after)
        assert "The template helper" in server.log() and "The grammar helper" in server.log()
        _, found, traceback = server.log().partition("Traceback")
        assert not found, traceback[:3000]
        assert kept_drafts(server, drafter) > drafts_before
        assert kept_drafts(server, "ngrams") and kept_drafts(server, "grammar")
        assert server.metric("lockstep_preemptions_total") > 0
        assert server.metric("lockstep_cached_prompt_tokens_total") > 0
        assert server.metric("lockstep_http_responses_total", status=500) == 0
        pids = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
        assert server.stop() == 0
        wait_until(lambda: not any(map(is_running, pids)), "every process to end")
        assert not list(Path(run_root).iterdir())


def report(run, elapsed_s, before, after):
    engine = ["generated_tokens", "resumed_requests", "preemptions", "accepted_draft_tokens", "replica_losses"]
    rows = {
        "seconds": round(elapsed_s),
        "requests": run.counts.total(),
        **{f"  {outcome}": count for outcome, count in sorted(run.counts.items())},
        "faults": dict(run.faults),
        **{name.replace("_", " "): int(run.server.metric(f"lockstep_{name}_total")) for name in engine},
        "slowest /health": f"{run.slowest_health_s:.2f} s",
        **{name: f"{before[name]:,} -> {after[name]:,}" for name in before},
        "leaks": leaks(before, after) or "none",
    }
    print("", *(f"{name:30}{value}" for name, value in rows.items()), sep="\n")


@pytest.mark.stress
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "drafter", ["self", *(pytest.param(each, marks=pytest.mark.soak) for each in ("mtp", "model"))]
)
def test_for_a_minute(launch, drafter):
    soak(launch, drafter, seconds=45, num_cases=45)


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_at_length(launch, drafter):
    soak(launch, drafter, seconds=float(os.environ.get("SOAK_SECONDS", 480)), num_cases=180)


@pytest.mark.soak
def test_it_fails_if_an_adapter_changes_under_the_steps_of_a_client_that_has_left(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from lockstep.router.scheduling.scheduler import Scheduler\nScheduler.reads = lambda self, slot: False\n"
    )
    with Server(*launch, env={"PYTHONPATH": tmp_path}) as server:
        run = Soak(server, traffic.catalogue(Random(2024), 9))
        with pytest.raises(AssertionError, match="an answer differs: after an adapter swap"):
            run.run("soak", lambda: run.wait_for_swaps(1000))
        print(f"\nFound at swap {run.counts['swapped']}")
