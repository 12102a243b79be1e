"""Each format's grammar and parser, against replies as the models write them."""

import json
from contextlib import closing

import pytest

from lockstep.proto.settings import TOOL_CALL_FORMATS
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.known_formats import CALL_FORMATS, find_call_format
from lockstep.router.errors import ToolError
from lockstep.router.text.grammar import Grammar
from tests.router.chat.model_text import TAG, ChatModel, read, read_however_cut

QUESTION = [{"role": "user", "content": "Read it"}]
READ = OfferedTool(
    name="read",
    parameters={
        "properties": {
            "path": {"$ref": "#/$defs/path"},
            "offset": {"type": "integer", "minimum": -(2**63)},
            "limit": {"type": "integer"},
            "options": {"properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
        },
        "required": ["path"],
        "$defs": {"path": {"type": "string", "pattern": "^(?!x)"}},
    },
)
TOOLS = (READ, OfferedTool(name="read_all"))
# The keys are not in the schema's order, and a string looks like a number.
ARGUMENTS = {"limit": 3, "path": "12", "offset": 1, "options": {"tags": ['é "}"']}}
WRITTEN, OPTIONS = (json.dumps(each, ensure_ascii=False) for each in (ARGUMENTS, ARGUMENTS["options"]))
BARE = {"limit": 3, "path": 12, "offset": 1, "options": OPTIONS}.items()
CALL = f'{{"name": "read", "arguments": {WRITTEN}}}'
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
THOUGHT = "<think>\nHm <\n</think>\n\n"

# For each format: what marks its templates, and a reply with one call, which may begin with a thought.
FORMATS = {
    "hermes": ("<tool_call> <think>", THOUGHT + HERMES),
    "granite4": ("<tool_call> <|start_of_role|>", HERMES.replace(WRITTEN, json.dumps(json.dumps(ARGUMENTS, indent=2)))),
    "generic": ("", HERMES),
    "llama": ('<|start_header_id|> "parameters": ', f'{{"type": "function", "name": "read", "parameters": {WRITTEN}}}'),
    "mistral": ("[TOOL_CALLS]", f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1B2c3D4e"}}]'),
    "mistral-args": ("[TOOL_CALLS] [ARGS] [THINK]", f"[THINK]Hm <[/THINK][TOOL_CALLS]read[ARGS]{WRITTEN}"),
    "granite": ("<|tool_call|>", f"<|tool_call|>[{CALL}]"),
    "qwen-xml": (
        "<tool_call> <function= <think>",
        f"{THOUGHT}<tool_call>\n<function=read>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in BARE)
        + "</function>\n</tool_call>",
    ),
    "glm": (
        "<tool_call> <arg_key> <think>",
        "\n<think>Hm <</think>\n<tool_call>read\n"
        + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in BARE)
        + "</tool_call>",
    ),
    "deepseek": (
        "<｜tool▁calls▁begin｜> ```json <think>",
        f"{THOUGHT}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>read\n```json\n{WRITTEN}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": (
        "<｜tool▁calls▁begin｜> <think>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read<｜tool▁sep｜>{WRITTEN}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "kimi": (
        "<|tool_calls_section_begin|> <think>",
        f"{THOUGHT}<|tool_calls_section_begin|><|tool_call_begin|>functions.read:10<|tool_call_argument_begin|>"
        f"{WRITTEN}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "lfm2": (
        "List of tools: <think>",
        f"""<|tool_call_start|>[read(limit=3, path="12", offset=1, options={ARGUMENTS["options"]})]<|tool_call_end|>""",
    ),
    "nemotron": ("<TOOLCALL> <think>", f"{THOUGHT}<TOOLCALL>[{CALL}]</TOOLCALL>\n"),
    "gemma4": (
        "<|tool_call>",
        '<|channel>thought\nHm <\n<channel|><|tool_call>call:read{limit:3,path:<|"|>12<|"|>,offset:1,'
        'options:{tags:[<|"|>é "}"<|"|>]}}<tool_call|>',
    ),
    "harmony": (
        "<|channel|> <|message|>",
        "<|channel|>analysis<|message|>Hm <<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{WRITTEN}",
    ),
}


def template(signs, ending=""):
    turns = "{% for each in messages %}{{ each.role }}: {{ each.content }} {{ each.tool_calls }}\n{% endfor %}"
    return f"{{# {signs} #}}{{{{ tools }}}}{turns}assistant: {ending}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with closing(
        ChatModel(tmp_path_factory.mktemp("qwen"), template("<tool_call> <think>"), TAG.findall(THOUGHT + HERMES))
    ) as model:
        yield model


def test_every_format_can_be_named_and_is_found_from_its_template():
    assert set(TOOL_CALL_FORMATS) == set(CALL_FORMATS) == set(FORMATS)
    found = {name: find_call_format(signs, added_tokens=TAG.findall(reply)) for name, (signs, reply) in FORMATS.items()}
    assert found == CALL_FORMATS


def test_a_distilled_model_without_the_markers_token_keeps_the_generic_format():
    assert find_call_format(FORMATS["deepseek"][0], added_tokens=["<tool_call>"]) is CALL_FORMATS["generic"]


def test_a_format_that_is_not_read_is_refused_by_name(tmp_path):
    with closing(ChatModel(tmp_path, template("<｜DSML｜invoke"))) as model:
        assert model.prepare(QUESTION)
        with pytest.raises(ToolError, match=r"DeepSeek's DSML.*--tool-call-format generic"):
            model.prepare(QUESTION, tools=TOOLS)
    with closing(ChatModel(tmp_path, template("<｜DSML｜invoke"), call_format="generic")) as model:
        assert model.allows(model.prepare(QUESTION, tools=TOOLS)[0], HERMES)


@pytest.mark.parametrize(
    ("name", "as_tokens"),
    [(name, each) for name in FORMATS for each in (True, False) if each or not CALL_FORMATS[name].needs_token],
)
def test_a_call_is_allowed_and_reads_back_however_it_is_cut(tmp_path, name, as_tokens):
    signs, reply = FORMATS[name]
    ending = "<|end|><|start|>assistant" * (name == "harmony")
    with closing(ChatModel(tmp_path, template(signs, ending), TAG.findall(reply) * as_tokens)) as model:
        for must_call in (False, True):
            request, shape = model.prepare(QUESTION, tools=TOOLS, must_call=must_call)
            assert read_however_cut(shape, reply) == ("Hm <" * ("Hm" in reply), "", [("read", ARGUMENTS)], "tool_calls")
            assert model.allows(request, reply)
            assert not model.allows(request, reply.replace("limit", "other"))
            assert not model.allows(request, reply.replace("3", "x", 1))
        assert read(shape, reply[: reply.index("offset")])[3] == "eos_token"


@pytest.mark.parametrize(
    ("text", "thought", "said", "calls"),
    [
        ("\n<think>\n a < b \n</think>\n\nYes.", "a < b", "Yes.", 0),
        ("<think></think>Yes", "", "Yes", 0),
        (" <thin air, <tool> and <tool_call \n", "", " <thin air, <tool> and <tool_call \n", 0),
        ("<thin", "", "<thin", 0),
        ("", "", "", 0),
        (f"<think>hm</think>Wait.\n{HERMES}\n{HERMES}", "hm", "Wait.", 2),
        (f"<think>say {HERMES}</think>No.", f"say {HERMES}", "No.", 0),
    ],
)
def test_thought_text_and_calls_are_told_apart(qwen, text, thought, said, calls):
    request, shape = qwen.prepare(QUESTION, tools=TOOLS)
    assert read_however_cut(shape, text)[:3] == (thought, said, [("read", ARGUMENTS)] * calls)
    assert qwen.allows(request, text)
    assert qwen.allows(qwen.prepare(QUESTION, tools=TOOLS, parallel_calls=False)[0], text) == (calls < 2)


@pytest.mark.parametrize(
    "text", [HERMES.replace("read", "other"), HERMES + "and more", "<tool_call>nonsense", "<|im_start|>"]
)
def test_the_grammar_refuses_what_the_parser_could_not_read(qwen, text):
    assert not qwen.allows(qwen.prepare(QUESTION, tools=TOOLS)[0], text)


def test_a_schema_binds_after_the_thought_and_beside_tools(qwen):
    schema = Grammar("json_schema", '{"properties": {"age": {"type": "integer"}}, "required": ["age"]}')
    request, shape = qwen.prepare(QUESTION, schema, tools=TOOLS)
    verdicts = {'{"age":3}': True, HERMES: True, '{"age":3,"more":1}': False, "Three": False}
    for answer, allowed in verdicts.items():
        assert qwen.allows(request, THOUGHT + answer) == qwen.allows(request, answer) == allowed, answer
    assert read_however_cut(shape, THOUGHT + '{"age":3}')[:2] == ("Hm <", '{"age":3}')


def test_a_prompt_may_end_inside_the_thought(tmp_path):
    with closing(ChatModel(tmp_path, template("", "<think>\n"), ["<think>", "</think>"])) as model:
        request, shape = model.prepare(QUESTION, Grammar("regex", "Yes|No"))
        assert read_however_cut(shape, "clouds</think>Yes")[:2] == ("clouds", "Yes")
        assert model.allows(request, "clouds</think>Yes") and not model.allows(request, "Yes")
        assert read(model.prepare(QUESTION, separate_reasoning=False)[1], "a</think>b")[:2] == ("", "a</think>b")


def test_a_text_is_continued_inside_a_thought_that_the_template_opens_before_it(tmp_path):
    source = "{% for each in messages %}{{ '<think>\n' * (each.role != 'user') }}{{ each.content }}{% endfor %}"
    with closing(ChatModel(tmp_path, source, ["<think>", "</think>"])) as model:
        begun = {text: [*QUESTION, {"role": "assistant", "content": text}] for text in ("Hm", "Hm</think>So")}
        assert [model.prepare(each)[1].stage for each in begun.values()] == ["thought", "text"]


def test_a_template_can_cut_its_own_tag_off_by_its_length(tmp_path):
    source = (
        "{% set text = '<think>' + messages[0].content + '</think>' %}{{ text[:7] }}({{ text[7:-8] }}){{ text[-8:] }}"
    )
    with closing(ChatModel(tmp_path, source, ["<think>", "</think>"])) as model:
        prompt = model.prepare(QUESTION)[0].prompt
    assert (prompt, list(prompt.starts)) == ("<think>(Read it)</think>", [0, 16])


def test_a_call_stays_in_a_history_that_its_template_would_drop_it_from(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
    history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "21"}]
    with closing(ChatModel(tmp_path, "{% for each in messages %}{{ each.content }}|{% endfor %}")) as model:
        prompt = model.prepare(history, tools=TOOLS)[0].prompt
    assert f"|{HERMES}|The function returned:\n21\nNow use that" in prompt
