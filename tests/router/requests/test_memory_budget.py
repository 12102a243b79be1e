"""What happens to answers and newcomers when the router's memory is short."""

import pytest

from lockstep.proto.sampling import Sampling
from lockstep.router.api.common.logprobs import Logprobs
from lockstep.router.api.openai import chat
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.chat.known_formats import HERMES
from lockstep.router.chat.reply import Reply
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.errors import InvalidRequest, Overloaded
from lockstep.router.http.encoding import json_parts
from lockstep.router.requests.request import Request


def test_the_largest_answer_gives_way_and_the_others_go_on(rig):
    large = rig.run(rig.submit(*(Request(prompt="Hi", max_new_tokens=n) for n in (2000, 9000))))
    small = rig.start(max_new_tokens=1000)
    for choice in range(2):
        rig.feed(large, "7" * 2000, choice)
    reading = large.generations[0].tokens()
    assert next(reading).text == "7"
    rig.budget.limit_bytes = rig.budget.held_bytes
    rig.feed(small, "8" * 1000)
    assert rig.text(small) == "8" * 1000
    for read in (lambda: list(reading), large.generations[0].text, lambda: rig.text(large)):
        with pytest.raises(Overloaded, match="this was the largest; ask for fewer"):
            read()
    assert not rig.fleet.jobs
    for ticket in (small, large):
        rig.streams.close(ticket)
    assert rig.budget.held_bytes == 0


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
    rig.budget.limit_bytes = 2 * rig.budget.held_bytes
    with pytest.raises(Overloaded, match="requests in flight hold"):
        rig.start(**scored)
    with pytest.raises(InvalidRequest, match="fewer choices, tokens or logprobs"):
        rig.start(**scored, sampling=Sampling(top_n=5))
    for small in [rig.start() for _ in range(4)]:  # they pass, and the refusals kept no slot
        rig.streams.close(small)
    rig.streams.close(first)
    assert rig.job(**scored) in rig.fleet.jobs
