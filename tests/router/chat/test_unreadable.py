"""What a text model cannot read is left out of a history, and refused in the user's newest message."""

import pytest

from lockstep.router.api.anthropic.bodies import MessagesRequest
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import validate

TEXT = {"type": "text", "text": "Look"}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
PARTS = [
    (ChatRequest, {"type": "image_url", "image_url": {"url": "data:,"}}, "an image"),
    (ChatRequest, {"type": "input_audio", "input_audio": {"data": "AAAA"}}, "an audio clip"),
    (ChatRequest, {"type": "file", "file": {"file_id": "f"}}, "a file"),
    (MessagesRequest, IMAGE, "an image"),
    (MessagesRequest, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "a file"),
    (MessagesRequest, {"type": "code_execution_tool_result"}, "a part of type `code_execution_tool_result`"),
]


def say(role, *parts):
    return {"role": role, "content": list(parts)}


def result(*parts):
    return {"type": "tool_result", "tool_use_id": "c", "content": list(parts)}


def read(body, *messages):
    return "|".join(each.text for each in validate(body, {"messages": list(messages)}).to_conversation().messages)


@pytest.mark.parametrize(("body", "part", "name"), PARTS)
def test_the_model_is_told_what_a_history_lacks(body, part, name):
    shown, question, answer = say("user", TEXT, part), say("user", TEXT), say("assistant", TEXT)
    returned = say("tool", part) if body is ChatRequest else say("user", result(part))
    for history in (
        [shown, answer, question],
        [shown, question],  # the turn after a refusal
        [question, say("assistant", part), question],
        [question, answer, returned],
        [shown, answer, returned],
    ):
        assert f"[Left out: {name}, which" in read(body, *history)


@pytest.mark.parametrize(("body", "part", "name"), PARTS)
def test_the_newest_message_is_refused_by_name(body, part, name):
    for after in ([], [say("assistant", TEXT)], [say("system", TEXT)]):
        with pytest.raises(InvalidRequest, match=rf"`messages\[1\].content\[1\]` is {name};"):
            read(body, say("system", TEXT), say("user", TEXT, part), *after)


def test_a_file_beside_a_result_belongs_to_it():
    assert "an image" in read(MessagesRequest, say("user", result(TEXT), IMAGE))


def test_blocks_that_hold_text_are_read():
    found = {"type": "search_result", "title": "T", "source": "S", "content": [TEXT]}
    document = {"type": "document", "source": {"type": "content", "content": [TEXT]}}
    assert read(MessagesRequest, say("user", found, document)) == "T\nS\nLook\n\nLook"


@pytest.mark.parametrize("body", [ChatRequest, MessagesRequest])
@pytest.mark.parametrize(
    "part", [{"type": "text"}, {"type": []}, {"text": "a"}, {"type": "input_text", "text": "a"}, 1]
)
def test_a_malformed_text_is_not_left_out(body, part):
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content\[0\]"):
        read(body, say("user", part), say("user", TEXT))
