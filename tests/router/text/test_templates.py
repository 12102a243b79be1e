"""Chat templates give the text that transformers gives, and cannot outgrow or leave their sandbox."""

import asyncio
from contextlib import closing
from datetime import UTC, date, datetime

import psutil
import pytest
from transformers import PreTrainedTokenizerFast

from lockstep.router.chat.messages import Call, Message, plain
from lockstep.router.errors import InvalidRequest, TemplateError
from lockstep.router.limits import MAX_MESSAGES, MAX_TOOLS
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.loading import load_text

RICH = """\
{{- bos_token }}{% set state = namespace(turns=0) %}
{% if tools %}
  Century {{ strftime_now("%C") }}. {{ tools | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "skip" %}{% continue %}{% endif %}
    {% if message.role == "robot" %}{{ raise_exception("no role " + message.role) }}{% endif %}
    {% set state.turns = state.turns + 1 %}
[{{ message.role }} {{ state.turns }}]{{ message.reasoning_content }}
    {% if message.role == "assistant" %}
        {% generation %}{{ message.content | default("") | trim }}{% endgeneration %}
        {% for call in message.tool_calls | default([]) %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
    {% else %}
{{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{{ "<think>" if enable_thinking }}{% endif %}
"""
TOOLS = [
    {"type": "function", "function": {"name": "größe", "description": "<b> & 'c'", "parameters": {"z": 1, "a": 2}}}
]
USER = {"role": "user", "content": "Hi {{ 7 * 7 }} {% raw %} \0 🦜"}
CALL = Message("assistant", calls=(Call("c", "größe", {"n": 1e30}),)).for_template()
# Evaluates whichever expression a test picks, so that one sandbox serves them all.
HOSTILE = {
    "repeat": ("{{ 'x' * size * size }}", "MiB of memory"),
    "filter": ("{{ 'x' | center(size * size) }}", "MiB of memory"),
    "format": ("{{ '%*d' % (size * 20000, 1) }}", "MiB of memory"),
    "doubling": (
        "{% set n = namespace(s='x') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "MiB of memory|limit of 2 s",  # whichever comes first
    ),
    "output": ("{% for _ in range(size) %}{{ 'x' * 1000 }}{% endfor %}", "longer than the limit"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    "escape": ("{{ messages.__class__.__mro__ }}", "unsafe"),
    "mutation": ("{{ messages.append(1) }}", "unsafe"),
    "file": ("{% include 'config.json' %}", "no loader"),
    "syntax": ("\n{% if %}", "invalid at line 2"),
    "loops": ("{% for _ in range(size) %}{% for _ in range(size) %}{% endfor %}{% endfor %}", "more than the limit of"),
    "power": ("{{ size ** (size * 300) > 0 }}", "more than the limit of"),
}


def render(templates, *arguments):
    return asyncio.run(templates.render(*arguments))


@pytest.fixture(scope="module")
def rich(sentencepiece_model):
    oracle = PreTrainedTokenizerFast.from_pretrained(sentencepiece_model, chat_template=RICH)
    with closing(ChatTemplates({"default": RICH}, oracle.special_tokens_map)) as templates:
        yield templates, oracle


def test_the_models_own_template(folder, oracle):
    with closing(load_text(folder).templates) as templates:
        assert render(templates, [USER]) == oracle.apply_chat_template(
            [USER], tokenize=False, add_generation_prompt=True
        )
        unfinished = [USER, {"role": "assistant", "content": "Well, "}]
        expected = oracle.apply_chat_template(unfinished, tokenize=False, continue_final_message=True)
        assert render(templates, unfinished) == expected
        assert not templates.uses_tools


@pytest.mark.parametrize(
    ("messages", "tools", "options", "implied"),
    [
        ([{"role": "skip"}, USER], None, {"enable_thinking": True}, {"add_generation_prompt": True}),
        ([USER, CALL, {"role": "tool", "content": "3"}], TOOLS, {}, {"add_generation_prompt": True}),
        (
            [USER, Message("assistant", plain("Well, "), thought="hm").for_template()],
            None,
            {},
            {"continue_final_message": True},
        ),
        ([USER, {"role": "assistant", "content": "Done"}], None, {"add_generation_prompt": True}, {}),
        ([USER], None, {"add_generation_prompt": False, "bos_token": "^"}, {}),
    ],
)
def test_the_text_is_that_of_transformers(rich, messages, tools, options, implied):
    templates, oracle = rich
    expected = oracle.apply_chat_template(messages, tools, tokenize=False, **options, **implied)
    assert render(templates, messages, tools, options) == expected


def test_a_template_gives_the_same_text_in_any_process(monkeypatch):
    source = """{{ strftime_now("%d %b %Y %H:%M:%S.%f %z %Z %s %c") }}|{{ messages[0].content }}|
    {{- messages[0].items }}|
    {{ range(9999) | random }} {{ lipsum(1) }} {{ keys.keys() - ["a"] }} {{ messages | map("string") | upper }}"""
    message, keys = {"role": "user", "content": "<Foo at 0x7f00aa55>"}, dict.fromkeys("abcdefghij")
    texts = set()
    for seed, zone in enumerate(["EAST-14", "WEST+12"]):
        monkeypatch.setenv("TZ", zone)
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        with closing(ChatTemplates({"default": source}, {})) as templates:
            texts |= {render(templates, [message], None, {"keys": keys}, date(2025, 3, 1)) for _ in range(2)}
            days = [datetime.now(UTC), render(templates, [message], None, {"keys": keys}), datetime.now(UTC)]
            assert days[1][:17] in {f"{day:%d %b %Y} 00:00" for day in days[::2]}
    [text] = texts
    assert text.split("|")[:3] == [
        "01 Mar 2025 00:00:00.000000 +0000 UTC 1740787200 Sat Mar  1 00:00:00 2025",
        "<Foo at 0x7f00aa55>",
        "<built-in method items of dict object>",
    ]


def test_the_longest_conversation_renders(rich):
    assert render(rich[0], [{"role": "user", "content": "x" * 150}] * MAX_MESSAGES).count("x") == 150 * MAX_MESSAGES


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ([[{"role": "robot"}]], TemplateError, "^Template error: no role robot$"),
        ([[]], InvalidRequest, "cannot be empty"),
        ([[USER] * (MAX_MESSAGES + 1)], InvalidRequest, f"up to {MAX_MESSAGES}"),
        ([[USER], TOOLS * (MAX_TOOLS + 1)], InvalidRequest, f"up to {MAX_TOOLS}"),
        ([[USER], None, {"messages": []}], InvalidRequest, "cannot set `messages`"),
        ([[USER, {**USER, "role": "skip"}], None, {"continue_final_message": True}], TemplateError, "leaves out"),
    ],
)
def test_refusals(rich, arguments, kind, message):
    with pytest.raises(kind, match=message):
        render(rich[0], *arguments)


@pytest.mark.parametrize("sources", [{}, {"default": ""}])
def test_a_model_without_a_template_says_so(sources):
    with pytest.raises(TemplateError, match="no chat template"):
        render(ChatTemplates(sources, {}), [USER])


def test_tools_in_plain_text_are_not_the_variable():
    assert ChatTemplates({"default": RICH}, {}).uses_tools
    assert not ChatTemplates({"default": "Use tools. {{ 'no tools' }}{{ message.tools }}"}, {}).uses_tools


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_template_is_refused_and_the_next_one_renders(name, monkeypatch):
    source, message = HOSTILE[name]
    if "more than the limit of" in message:
        monkeypatch.setattr("lockstep.router.text.renderers.TEMPLATE_SECONDS", 0.3)
    with closing(ChatTemplates({"tool_use": source, "default": "fine"}, {})) as templates:
        with pytest.raises(TemplateError, match=message):
            render(templates, [USER], TOOLS, {"size": 100_000})
        assert render(templates, [USER]) == "fine"


def test_a_cancelled_call_leaves_no_answer_for_the_next_and_closing_leaves_no_process():
    def helpers():
        return {child for child in psutil.Process().children() if "jinja:Renderer" in " ".join(child.cmdline())}

    async def scenario():
        first = asyncio.create_task(templates.render([{"content": "first"}]))
        while not helpers() - before:
            await asyncio.sleep(0.001)
        first.cancel()
        return await templates.render([{"content": "second"}])

    before = helpers()
    with closing(ChatTemplates({"default": "{{ messages[0].content }}"}, {})) as templates:
        assert asyncio.run(scenario()) == "second"
    assert helpers() == before
