"""Each format's grammar and parser, against replies as the models write them."""

import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from lockstep.router.chat.events import CallStart, Text
from lockstep.router.chat.tool_grammar import tool_grammar
from lockstep.router.chat.tool_parser import ToolCallParser
from lockstep.router.chat.tools import GENERIC, HERMES, LLAMA, MISTRAL, OfferedTool, ToolUse, call_format, fit_history
from lockstep.router.text.tokenizer import Tokenizer

EOS = 2
NOTE = {"properties": {"text": {"$ref": "#/$defs/text"}}, "required": ["text"], "$defs": {"text": {"type": "string"}}}
TOOLS = (OfferedTool(name="note", parameters=NOTE), OfferedTool(name='odd "\\/é', parameters={"properties": {}}))
TRICKY = {"text": 'a "}" \\ {"name": "note", "arguments": {'}
CALLS = [("note", json.dumps(TRICKY)), ('odd "\\/é', "{}")]


def written(key="arguments"):
    return [f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": {arguments}}}' for name, arguments in CALLS]


HERMES_CALLS = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written())
LLAMA_CALLS = "; ".join(written("parameters"))
REPLIES = [
    (HERMES, HERMES_CALLS, "", CALLS),
    (HERMES, f"<think>\nHm.\n</think>\n\nOne moment.\n{HERMES_CALLS}", "<think>\nHm.\n</think>\n\nOne moment.", CALLS),
    (HERMES, "a < b, <tool> and <tool_call \n", "a < b, <tool> and <tool_call \n", []),
    (HERMES, "", "", []),
    (LLAMA, LLAMA_CALLS, "", CALLS),
    (LLAMA, f"<|python_tag|>{LLAMA_CALLS}", "", CALLS),
    (LLAMA, '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    (LLAMA, '{"name": "no', '{"name": "no', []),
    (MISTRAL, f"[TOOL_CALLS][{', '.join(written())}]", "", CALLS),
    (MISTRAL, "[TOOL_CALLS][" + ", ".join(call[:-1] + ', "id": "a1B2c3D4e"}' for call in written()) + "]", "", CALLS),
    (MISTRAL, "See [1].", "See [1].", []),
]


class Vocabulary:
    def __init__(self, folder, with_markers):
        backend = tokenizers.Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        backend.add_tokens(["<think>", "</think>"])
        if with_markers:
            backend.add_tokens(["<tool_call>", "</tool_call>"])
            backend.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]"])
        self.tokenizer = Tokenizer(backend, frozenset([EOS]))
        self.for_grammars = LLTokenizer(backend.to_str(), eos_token=EOS)

    def allows(self, use, *texts):
        grammar = LLMatcher.grammar_from_lark(tool_grammar(use, self.tokenizer))
        matcher = LLMatcher(self.for_grammars, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = [token for text in texts for token in self.tokenizer.encode(text, add_special_tokens=False)]
        return all(matcher.consume_token(token) for token in [*ids, EOS])


@pytest.fixture(scope="module", params=[True, False], ids=["marker tokens", "spelt markers"])
def vocabulary(request, real_model):
    return Vocabulary(real_model, with_markers=request.param)


def use_of(form, required=False, parallel=True):
    return ToolUse(format=form, tools=TOOLS, required=required, parallel=parallel)


@pytest.mark.parametrize(("form", "reply", "content", "calls"), REPLIES)
def test_the_grammar_allows_what_models_write(vocabulary, form, reply, content, calls):
    assert vocabulary.allows(use_of(form), reply)
    assert vocabulary.allows(use_of(form, required=True), reply) == (bool(calls) and not content)
    assert vocabulary.allows(use_of(form, parallel=False), reply) == (not calls)


@pytest.mark.parametrize(
    ("form", "texts"),
    [
        (HERMES, ['<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>']),
        (HERMES, ['<tool_call>\n{"name": "note", "arguments": {"text": 1}}\n</tool_call>']),
        (HERMES, ['<tool_call>\n{"name": "note", "arguments": {"text": "", "more": 1}}\n</tool_call>']),
        (HERMES, ["<tool", "_call", ">", "nonsense"]),
        (HERMES, [HERMES_CALLS, "and more"]),
        (HERMES, ["<|im_start|>"]),
        (LLAMA, ['{"name": "note", "parameters": nonsense']),
        (MISTRAL, ["[TOOL_CALLS][]"]),
    ],
)
def test_the_grammar_refuses_what_the_parser_could_not_read(vocabulary, form, texts):
    assert not vocabulary.allows(use_of(form), *texts)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(REPLIES), st.lists(st.integers(0, 40)))
def test_the_parser_reads_the_same_however_the_text_is_cut(case, sizes):
    form, reply, expected_content, expected_calls = case
    parser, pieces = ToolCallParser(use_of(form)), []
    for size in sizes:
        pieces += parser.feed(reply[:size])
        reply = reply[size:]
    pieces += parser.feed(reply, last=True)

    content, calls = "", []
    for piece in pieces:
        if isinstance(piece, Text):
            content += piece.text
        elif isinstance(piece, CallStart):
            calls.append((piece.name, ""))
        else:
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
    assert (content, calls, parser.made_calls) == (expected_content, expected_calls, bool(expected_calls))


def test_a_call_that_stops_inside_its_arguments_is_not_made():
    parser = ToolCallParser(use_of(HERMES))
    parser.feed(HERMES_CALLS[: HERMES_CALLS.rindex("{}") + 1], last=True)
    assert not parser.made_calls


LLAMA_TEMPLATE = """<|start_header_id|>{% for call in message.tool_calls %}{{ '"parameters": ' }}{% endfor %}"""


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (r"{{ '<tool_call>\n{\"name\": \"' }}", HERMES),
        (r"{{ '<tool_call>\n<function=' + call.name }}", GENERIC),
        (LLAMA_TEMPLATE, LLAMA),
        ("{{ '<|start_header_id|>' + message.role }}", GENERIC),
        ('{{ "[TOOL_CALLS][" }}', MISTRAL),
        ("{{ '[TOOL_CALLS]' + call.name + '[ARGS]' }}", GENERIC),
    ],
)
def test_the_format_is_read_from_the_template(template, form):
    assert call_format(template) == form


def test_llamas_history_has_one_call_a_message():
    message = {"role": "assistant", "content": "", "tool_calls": ["first", "second"]}
    assert [each["tool_calls"] for each in fit_history([message], LLAMA_TEMPLATE)] == [["first"], ["second"]]
