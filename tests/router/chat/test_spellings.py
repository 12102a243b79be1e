"""Calls as models write them where they stray from their templates, and the strings that an argument may hold."""

import ast
import json
import random
import re
from contextlib import ExitStack, closing
from functools import cache

import pytest

from lockstep.router.chat.answer_stops import AnswerStops
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.known_formats import CALL_FORMATS
from lockstep.router.chat.messages import Call
from tests.router.chat.model_text import TAG, ChatModel, read, read_however_cut
from tests.router.chat.test_formats import FORMATS, QUESTION, template

NOTE = OfferedTool(
    name="note", parameters={"properties": {"text": {"type": "string"}, "more": {}}, "required": ["text"]}
)
TOOLS = (NOTE, OfferedTool(name="notes"))
NOTED = ("note", {"text": "a"})
FUNCTION = "<function=note>\n<parameter=text>\na\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
NAMED_LATE = '{"arguments": {"text": "a"}, "name": "note"}'
KIMI, DEEPSEEK, NEMOTRON = (
    CALL_FORMATS[name].write([Call(None, *NOTED)] * 2) for name in ("kimi", "deepseek", "nemotron")
)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def model_of(name):
        signs, reply = FORMATS[name]
        ending = "<|end|><|start|>assistant" * (name == "harmony")
        tags = sorted({*TAG.findall(reply), "<think>", "</think>"})
        return stack.enter_context(closing(ChatModel(tmp_path_factory.mktemp(name), template(signs, ending), tags)))

    with ExitStack() as stack:
        yield model_of


@pytest.mark.parametrize(
    ("name", "reply", "thought", "said", "calls"),
    [
        ("granite", f"<tool_call>[{NAMED_LATE}, {NAMED_LATE}]", "", "", 2),
        ("granite", f"A <tool_call> tag.\n<tool_call>[{NAMED_LATE}]", "", "A <tool_call> tag.", 1),
        ("granite", f"<function_call>[{NAMED_LATE}]", "", "", 1),
        ("granite", f"A <tool_call> tag.\n<function_call>[{NAMED_LATE}]", "", "A <tool_call> tag.", 1),
        ("granite", "Write <function_call> or <tool_call>.", "", "Write <function_call> or <tool_call>.", 0),
        ("granite", "Write <tool_call>[1] or <tool_call>", "", "Write <tool_call>[1] or <tool_call>", 0),
        ("granite4", '<tool_call>\n{"name": "note", "arguments": "{\\"text\\":\\"a\\"}"}\n</tool_call>', "", "", 1),
        ("mistral", f"[TOOL_CALLS] [{NAMED_LATE}]", "", "", 1),
        ("hermes", f"<tool_call>{NAMED_LATE}</tool_call><tool_call>\n{NAMED_LATE}\n</tool_call>", "", "", 2),
        ("hermes", '<tool_call>{"name":"note","parameters":{"text":"a"}}</tool_call>', "", "", 1),
        ("hermes", f"<think>Hm.\n<tool_call>\n{NAMED_LATE}\n</tool_call>", "Hm.", "", 1),
        ("llama", '{"name": "note", "arguments": {"text": "a"}}', "", "", 1),
        ("llama", '{"name": "Ann", "arguments": 3}', "", '{"name": "Ann", "arguments": 3}', 0),
        ("qwen-xml", FUNCTION, "", "", 1),
        ("qwen-xml", f"Wait.\n\n{FUNCTION}\n</tool_call>\n{FUNCTION}\n{FUNCTION}", "", "Wait.", 3),
        ("qwen-xml", "Write <function=NAME> or <function=", "", "Write <function=NAME> or <function=", 0),
        ("qwen-xml", XML.replace("a\n</p", "a</p"), "", "", 1),
        ("qwen-xml", f"<think>\nHm.\n\n{XML}", "Hm.", "", 1),
        ("qwen-xml", f"<think>A <tool_call> tag. {XML}\n{XML}\n</think>\n\n", "A <tool_call> tag.", "", 2),
        ("qwen-xml", f"<think>Say {XML}? No.\n{XML}\n", f"Say {XML}? No.", "", 1),
        ("qwen-xml", f"<think>Say {XML}\n</think>\n\nNo.", f"Say {XML}", "No.", 0),
        ("qwen-xml", f"<think>Say {XML}</think>{XML}", f"Say {XML}", "", 1),
        ("qwen-xml", "<think>A <tool_call>\n<function=NAME></think>", "A <tool_call>\n<function=NAME>", "", 0),
        ("qwen-xml", f"{XML}\n\n{XML}\n", "", "", 2),
        ("qwen-xml", f"<think>Say {XML}\n</think>{XML}\n", f"Say {XML}", "", 1),
        ("kimi", f"<think>Hm.{KIMI}", "Hm.", "", 2),
        ("kimi", f"<think>Say {KIMI}?</think>Wait.{KIMI}", f"Say {KIMI}?", "Wait.", 2),
        ("deepseek", f"<think>Hm.\n{DEEPSEEK}\n</think>", "Hm.", "", 2),
        ("nemotron", f"<think>A <TOOLCALL>[ tag. {NEMOTRON}\n", "A <TOOLCALL>[ tag.", "", 2),
        ("lfm2", "<think>Hm<|tool_call_start|>[note(text='a'),note(text=\"a\")]<|tool_call_end|>", "Hm", "", 2),
        ("glm", "<think>Hm<tool_call>note<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>", "Hm", "", 1),
        ("gemma4", '<|channel>thought\nHm<|tool_call>call:note{text:<|"|>a<|"|>}<tool_call|>', "Hm", "", 1),
    ],
)
def test_a_whole_call_is_a_call_and_a_mention_is_not(model_of, name, reply, thought, said, calls):
    model = model_of(name)
    request, shape = model.prepare(QUESTION, tools=TOOLS)
    assert read_however_cut(shape, reply) == (thought, said, [NOTED] * calls, "tool_calls" if calls else "eos_token")
    assert model.allows(request, reply)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("granite", f"<tool_call>[{NAMED_LATE.replace('note', 'notes')}]"),
        ("granite4", '<tool_call>\n{"name": "note", "arguments": "{\\"text\\": 1}"}\n</tool_call>'),
        ("kimi", f"<think>{KIMI.replace('text', 'other')}</think>"),
        ("lfm2", "<|tool_call_start|>[note('a')]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[note(text='a', text='b')]<|tool_call_end|>"),
        ("lfm2", r"<|tool_call_start|>[note(text='\ud800')]<|tool_call_end|>"),
        ("qwen-xml", "<function=note>\n</function>"),
        ("qwen-xml", "<think>A <tool_call> tag"),
        ("qwen-xml", f"<think>{XML.replace('=text', '=other')}"),
    ],
)
def test_those_spellings_are_held_to_the_schema_too(model_of, name, reply):
    model = model_of(name)
    assert not model.allows(model.prepare(QUESTION, tools=TOOLS)[0], reply)


@pytest.mark.parametrize(
    "written",
    [
        r"""text='it\'s "a" \\ \n\t\x41\u00e9', more=[None, True, -1.5e3, {'a)': 'b=', "c": [False]}]""",
        r"""mode='it\'s', text="(a, b]" """.strip(),
        'text="", mode=None, more={}',
    ],
)
def test_keyword_arguments_mean_what_they_do_in_python(model_of, written):
    properties = NOTE.parameters["properties"] | {"mode": {"enum": ["it's", None]}}
    model, reply = model_of("lfm2"), f"<|tool_call_start|>[note({written})]<|tool_call_end|>"
    request, shape = model.prepare(QUESTION, tools=[OfferedTool(name="note", parameters={"properties": properties})])
    expected = {each.arg: ast.literal_eval(each.value) for each in ast.parse(f"f({written})").body[0].value.keywords}
    assert read_however_cut(shape, reply)[2] == [("note", expected)]
    assert model.allows(request, reply)


def test_a_python_string_keeps_a_line_break_and_a_backslash_that_escapes_nothing(model_of):
    model, reply = model_of("lfm2"), "<|tool_call_start|>[note(text='\\d\n')]<|tool_call_end|>"
    request, shape = model.prepare(QUESTION, tools=TOOLS)
    assert read_however_cut(shape, reply)[2] == [("note", {"text": "\\d\n"})] and model.allows(request, reply)


def test_a_call_that_is_cut_short_stays_in_its_thought(model_of):
    shape = model_of("qwen-xml").prepare(QUESTION, tools=TOOLS)[1]
    assert read_however_cut(shape, f"<think>Hm {XML[:-5]}") == (f"Hm {XML[:-5]}", "", [], "eos_token")


def test_a_thoughts_budget_waits_for_its_call(model_of):
    model, call = model_of("qwen-xml"), XML.replace("\na\n", "\n" + "a b " * 30 + "\n")
    request = model.prepare(QUESTION, tools=TOOLS, reasoning_budget=30)[0]
    assert model.allows(request, f"<think>{call}</think>")
    assert not model.allows(request, f"<think>{call} and</think>")


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma4", "lfm2"])
def test_a_strict_tools_anchored_pattern_is_enforced(model_of, name):
    schema = {"properties": {"text": {"type": "string", "pattern": "^(?:a/b+)?$"}}}
    model = model_of(name)
    request = model.prepare(QUESTION, tools=[OfferedTool(name="note", parameters=schema, strict=True)])[0]
    for text, allowed in {"a/bb": True, "": True, "a/": False}.items():
        assert model.allows(request, CALL_FORMATS[name].write([Call(None, "note", {"text": text})])) == allowed


PIECES = [
    *" \n\t\r\"\\'<>{}[],:;\0\x7fé🦜\u2028",
    *("\n", "a", "12", "null", "True", "\\n", "\\u0041", "{name}", '"}', "<think>", "</think>", "<tool_call>"),
    *("</tool_call>", "</parameter>", "</parameter>", "</parameter>\n", "<parameter=more>", "</function>"),
    *("<function=note>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", '<|"|>', "[ARGS]", "<|end|>"),
]
# What has no escapes cannot hold what ends it.
INEXPRESSIBLE = {
    "qwen-xml": r"\n</parameter>|</parameter>\n(<parameter=|</function>)",
    "glm": "</arg_value>",
    "gemma4": r'<\|"\|>',
}
PLAIN_JSON = ("deepseek", "deepseek-v3.1", "kimi", "nemotron")  # the same reading of values, between other tags


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.soak] * (name in PLAIN_JSON)) for name in FORMATS]
)
def test_any_string_survives_as_a_value(model_of, name):
    model, rng = model_of(name), random.Random(name)
    request, shape = model.prepare(QUESTION, tools=TOOLS)
    tokenizer = model.text.tokenizer
    specials = re.compile("|".join(re.escape(tokenizer.added_tokens[id]) for id in tokenizer.special_ids))
    texts = ["", *PIECES, *("".join(rng.choices(PIECES, k=rng.randint(2, 8))) for _ in range(300))]
    for index, text in enumerate(texts):
        if name in INEXPRESSIBLE and re.search(INEXPRESSIBLE[name], text):
            continue
        arguments = {"text": text, "more": [{"k": text}]} if index % 2 else {"more": 1, "text": text}
        reply = CALL_FORMATS[name].write([Call(None, "note", arguments)])
        if name == "granite4" and index % 3 == 0:
            reply = reply.replace(json.dumps(arguments, ensure_ascii=False), json.dumps(json.dumps(arguments)))
        for cuts in ((), range(len(reply)), sorted(rng.sample(range(len(reply)), 5))):
            assert read(shape, reply, cuts) == ("", "", [("note", arguments)], "tool_calls"), reply
        # Inside a value, a model spells a special token with ordinary ones, as its prompt does. `allows` would not.
        if index < 70 and not specials.search(text):
            assert model.allows(request, reply), reply


@pytest.mark.parametrize(
    ("reply", "stop", "kept"),
    [
        ("<think>\nNo.\n\nHm\n</think>\n\nYes.\n\nMore", "\n\n", "<think>\nNo.\n\nHm\n</think>\n\nYes."),
        ("<think>a b</think>b a b", "a b", "<think>a b</think>b "),
        ("<think>a</think>b", "ab", None),
        (f"Wait.\n{XML}\n{XML}", "\n", None),
        (f"<think>{XML}", "note", None),
        (f"Wait, a note.\n{XML}", "note", "Wait, a "),
        ("Yes\n", "\n", "Yes"),
    ],
)
def test_a_stop_string_counts_only_in_the_answer(model_of, reply, stop, kept):
    shape = model_of("qwen-xml").prepare(QUESTION, tools=TOOLS)[1]
    for pieces in (reply, *([reply[:cut], reply[cut:]] for cut in range(len(reply)))):
        stops = AnswerStops(shape, [stop])
        released = "".join(stops.push(piece) for piece in pieces if not stops.match) + stops.flush()
        assert (released, stops.match) == ((reply, None) if kept is None else (kept, stop))
