"""Helpers that are stopped, killed or busy."""

import asyncio
import logging
import signal
from contextlib import closing

import psutil
import pytest

from lockstep.router.errors import TemplateError, Unavailable
from lockstep.router.text.chat_templates import ChatTemplates
from tests.support.server import is_running

TEMPLATE = "{% for _ in range(turns) %}{% for _ in range(10000) %}{% endfor %}{% endfor %}{{ messages[0].content }}"
ENDLESS = 100_000


class Rig:
    def __init__(self):
        self.templates = ChatTemplates({"default": TEMPLATE}, {})
        self._others = set(psutil.Process().children())

    def render(self, text, turns=0):
        return asyncio.create_task(self.templates.render([{"content": text}], None, {"turns": turns}))

    def helpers(self):
        return [child for child in set(psutil.Process().children()) - self._others if is_running(child.pid)]

    async def busy_helper(self, spent_s=0.5):
        """One that is well past its start."""
        while not (busy := [helper for helper in self.helpers() if helper.cpu_times().user > spent_s]):
            await asyncio.sleep(0.01)
        return busy[0]

    def close(self):
        self.templates.close()


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr("lockstep.router.text.renderers.TEMPLATE_SECONDS", 300)
    monkeypatch.setattr("lockstep.router.text.sandbox.HELPER_STALL_SECONDS", 1)
    with closing(Rig()) as rig:
        yield rig
    assert not rig.helpers()


@pytest.mark.parametrize("size", [10, 400_000], ids=["short", "more than the socket holds"])
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGSTOP, "not running"), (signal.SIGKILL, "signal 9")])
def test_a_stopped_or_killed_helper_is_replaced_and_the_call_repeated(rig, caplog, number, cause, size):
    async def scenario():
        await rig.render("x" * size)
        [helper] = rig.helpers()
        helper.send_signal(number)
        assert await rig.render("y" * size) == "y" * size
        assert not is_running(helper.pid)

    with caplog.at_level(logging.WARNING):
        asyncio.run(scenario())
    assert cause in caplog.text


@pytest.mark.parametrize("died_idle", [False, True])
def test_a_call_that_loses_two_new_helpers_is_the_servers_failure(rig, caplog, died_idle):
    async def scenario():
        if died_idle:
            await rig.render("first")
            [idle] = rig.helpers()
            idle.kill()
            while is_running(idle.pid):
                await asyncio.sleep(0.01)
        rendering = rig.render("never", ENDLESS)
        for _ in range(2):
            helper = await rig.busy_helper()
            helper.kill()
            while is_running(helper.pid):
                await asyncio.sleep(0.01)
        with pytest.raises(Unavailable, match="template helper was killed by signal 9"):
            await rendering
        assert await rig.render("fine") == "fine"

    asyncio.run(scenario())
    assert caplog.text.count("The template helper was killed by signal 9") == 2 + died_idle


def test_a_slow_template_holds_up_no_other_and_is_not_taken_for_stopped(rig):
    async def scenario():
        slow = rig.render("never", ENDLESS)
        helper = await rig.busy_helper()
        texts = [str(index) for index in range(20)] + ["large " * 200_000]
        assert await asyncio.gather(*map(rig.render, texts)) == texts
        assert await rig.busy_helper(spent_s=1.5) == helper
        assert not slow.done()

    asyncio.run(scenario())


def test_a_short_conversation_that_needs_much_memory_gets_it():
    with closing(ChatTemplates({"default": "{{ ('x' * size) | length }}"}, {})) as templates:
        assert asyncio.run(templates.render([{}], None, {"size": 30_000_000})) == "30000000"
        with pytest.raises(TemplateError, match="56 MiB of memory"):
            asyncio.run(templates.render([{}], None, {"size": 60_000_000}))
