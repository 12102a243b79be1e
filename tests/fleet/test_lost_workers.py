"""Behind each router, one worker is drained and another killed under load."""

import contextlib
import os
import signal

import pytest

from tests.fleet.page import Page
from tests.fleet.traffic import REQUESTS, Traffic, ask
from tests.promise.answers import stopped
from tests.support.server import wait_until

pytestmark = pytest.mark.fleet


@contextlib.contextmanager
def caught_at_work(worker):
    """Holds its shard still, at a moment when it has a request."""

    def has_work():
        return worker.metric("lockstep_running_sequences") + worker.metric("lockstep_waiting_sequences")

    wait_until(has_work, "a request at the worker")
    with stopped(*worker.shard_pids()):
        wait_until(has_work, "a request at the stopped worker")
        yield


def test_every_finished_answer_has_the_bits_that_it_has_alone(router, tiny_model, tmp_path):
    with contextlib.ExitStack() as stack:
        page = Page(stack, tmp_path)
        drained, killed, survivor = page.launch("chat", tiny_model)
        alone = [ask(survivor.url, *request) for request in REQUESTS]
        assert all(answer.tokens and answer.finish_reason for answer in alone)
        stack.enter_context(page.routing(page.commands(router)[0]))

        with Traffic(page.router_url) as draining:
            draining.wait_for_a_round()
            with caught_at_work(drained):
                drained.process.terminate()
                wait_until(lambda: drained.get("/health").status_code == 503, "the drain")
            assert drained.wait() == 0
            draining.wait_for_a_round()
        for index, answer in draining.answers:
            assert answer == alone[index]

        with Traffic(page.router_url) as killing:
            killing.wait_for_a_round()
            with caught_at_work(killed):
                for pid in reversed(killed.pids()):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            killing.wait_for_a_round()
            killing.wait_for_a_round()
        cut = [(index, answer) for index, answer in killing.answers if not answer.finish_reason]
        for index, answer in killing.answers:
            assert answer == alone[index] or (index, answer) in cut
        for index, answer in cut:
            assert answer.tokens == alone[index].tokens[: len(answer.tokens)]
            assert ask(page.router_url, *REQUESTS[index]) == alone[index]
        print(f"\n{router}: {len(draining.answers) + len(killing.answers)} answers, {len(cut)} of them cut by the kill")
