"""Slots are taken before any work, and given back on every way out."""

import asyncio
import dataclasses
import time
from contextlib import closing
from unittest import mock

import pytest

from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.messages import said
from lockstep.router.engine.messages import JobFailure, NewTokens
from lockstep.router.errors import GenerationError, InvalidRequest, Overloaded, Unavailable
from lockstep.router.requests.request import Request
from tests.router.requests.rig import SETTINGS, Rig


def test_every_way_out_frees_the_slot_once(rig):
    finished, left, failed, _ = (rig.start() for _ in range(4))
    with pytest.raises(Overloaded):
        rig.start()
    rig.feed(finished, "<|im_end|>")
    rig.send(JobFailure(failed.generations[0].job, GenerationError("lost")))
    with pytest.raises(GenerationError, match="lost"):
        rig.run(failed.finished())
    for ticket in (finished, left, failed):
        rig.streams.close(ticket)
    rig.send(NewTokens(left.generations[0].job, [(7, -1.0, ())], "length"))  # it was on its way
    with pytest.raises(Overloaded):
        rig.start(choices=4)
    assert len(rig.start(choices=3).generations) == 3
    for line in ("success 1", 'failure{err="dropped"} 1', 'failure{err="generation"} 1', 'failure{err="overloaded"} 2'):
        assert f"tgi_request_{line}.0" in rig.metrics.render().decode()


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
    rig.run(rig.chats.prompter())

    async def render(*_):
        rendering.append(time.monotonic())
        with pytest.raises(Overloaded):  # the slots are taken by now
            await rig.chats.start(rig.open(), conversation, Request())
        return "Hi"

    conversation, ticket = Conversation(messages=[said("user", "Hi")]), rig.open()
    with mock.patch.object(rig.parts.text.templates, "render", render):
        with pytest.raises(InvalidRequest):
            rig.run(rig.chats.start(rig.open(), conversation, Request(max_new_tokens=0)))
        rig.run(rig.chats.start(ticket, conversation, Request(choices=4)))
    rig.feed(ticket, "<|im_end|>")
    [rendered_at], generation = rendering, ticket.generations[0]
    assert ticket.summary(generation).first_token_s > generation.first_token_at - rendered_at


def test_draining_refuses_new_work_and_waits_for_the_rest(rig):
    async def begin():
        drain = asyncio.create_task(rig.streams.drain())
        await asyncio.sleep(0)
        return drain

    running, drain = rig.start(), rig.run(begin())
    with pytest.raises(Unavailable):
        rig.start()
    assert not drain.done() and not rig.parts.admission.healthy
    rig.feed(running, "<|im_end|>")
    rig.run(asyncio.wait([drain]))


def test_what_outlasts_the_drain_gets_an_error(text):
    with closing(Rig(text, dataclasses.replace(SETTINGS, drain_timeout_s=0.01))) as rig:
        ticket = rig.start()
        rig.run(rig.streams.drain())
        with pytest.raises(Unavailable, match="shut down"):
            rig.text(ticket)


def test_the_template_is_probed_once_and_again_only_if_its_helper_was_lost(rig):
    async def crowd():
        return await asyncio.gather(*(rig.chats.prompter() for _ in range(3)), return_exceptions=True)

    with mock.patch("lockstep.router.chat.reply.Dialect.probe", side_effect=[Unavailable(), mock.Mock()]) as probe:
        lost, second, third = rig.run(crowd())
    assert isinstance(lost, Unavailable) and second is third and probe.call_count == 2
