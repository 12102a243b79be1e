from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.router.chat.events import Arguments, CallStart, Finish, Reasoning, Text
from lockstep.router.chat.reply import Reply
from lockstep.router.chat.thoughts import ThoughtParser
from lockstep.router.chat.tool_parser import ToolCallParser
from lockstep.router.chat.tools import HERMES, OfferedTool, ToolUse

CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
CALLED = [(CallStart, "f"), (Arguments, "{}"), (Finish, "tool_calls")]
ENDED = (Finish, "eos_token")


def read(prompt, text, cuts):
    use = ToolUse(format=HERMES, tools=(OfferedTool(name="f"),), required=False, parallel=True)
    reply = Reply(None, ToolCallParser(use), ThoughtParser(prompt))
    events = [
        event for start, stop in pairwise([0, *sorted(cuts), None]) for event in reply.read(text[start:stop], None)
    ]
    events += reply.read("", "eos_token")
    field = {CallStart: "name", Finish: "reason"}
    return [
        (kind, "".join(getattr(each, field.get(kind, "text")) for each in run)) for kind, run in groupby(events, type)
    ]


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\n a < b \n</think>\n\nYes. <think>", [(Reasoning, "a < b"), (Text, "Yes. <think>"), ENDED]),
        ("<think>\n", "clouds</think>Yes", [(Reasoning, "clouds"), (Text, "Yes"), ENDED]),
        ("", "<think></think>Yes", [(Text, "Yes"), ENDED]),
        ("", " <thin air", [(Text, " <thin air"), ENDED]),
        ("", "<thin", [(Text, "<thin"), ENDED]),
        ("", "<think>cut </thi", [(Reasoning, "cut </thi"), ENDED]),
        ("", f"<think>hm</think>Wait.\n{CALL}", [(Reasoning, "hm"), (Text, "Wait."), *CALLED]),
        ("", f"<think>hm <{CALL}", [(Reasoning, "hm <"), *CALLED]),
    ],
)
@given(cuts=st.lists(st.integers(0, 90), max_size=30))
@settings(derandomize=True, max_examples=30, deadline=None)
def test_a_reply_gives_the_same_events_however_it_is_cut(prompt, text, expected, cuts):
    assert read(prompt, text, cuts) == expected
