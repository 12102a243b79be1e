"""Any history that is valid on an API renders, in every template.

LOCKSTEP_TEST_TEMPLATES names a folder of further `*.jinja` files, and LOCKSTEP_TEST_HISTORIES how many each gets.
"""

import asyncio
import os
import re
from contextlib import closing, contextmanager
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.known_formats import CALL_FORMATS, find_call_format
from lockstep.router.chat.messages import Call
from lockstep.router.chat.prompter import Prompter
from lockstep.router.requests.request import Request
from lockstep.router.requests.turns import Turns
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.control import ControlTokens
from lockstep.router.text.loading import load_text
from tests.router.chat.histories import APIS, History, Turn, over_chat
from tests.router.chat.model_text import TAG, read

OWN = Path(__file__).parent / "templates"
FOLDERS = [OWN, *map(Path, filter(None, [os.environ.get("LOCKSTEP_TEST_TEMPLATES")]))]
TEMPLATES = {path.stem: path for folder in FOLDERS for path in sorted(folder.glob("*.jinja"))}
CHECKPOINTS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
HISTORIES = int(os.environ.get("LOCKSTEP_TEST_HISTORIES", 60))

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "look", "description": "Looks", "parameters": SCHEMA}]
QUESTION = Turn("user", "Q1")


def calling(*ids, text="", thought=""):
    return Turn("assistant", text, thought, [(id, "look", {"city": f"in {id}"}) for id in ids])


def result(id):
    return Turn("tool", f"from {id}", call_id=id)


class Model:
    def __init__(self, templates, tokenizer, runner, call_format):
        self.templates, self.run = templates, runner.run
        self.dialect = self.run(Dialect.probe(templates, tokenizer, call_format))

    def prepare(self, conversation):
        ticket = SimpleNamespace(hold=SimpleNamespace(reserve=lambda size: None), replay=None)
        request, shape = self.run(
            Prompter(self.templates, self.dialect, Turns()).prepare(ticket, conversation, Request())
        )
        return request.prompt, shape

    def prompt(self, turns, tools=TOOLS, effort=None, api=over_chat):
        return self.prepare(api(turns, tools, effort))[0]

    def unfitted(self, conversation):
        messages = [message.for_template() for message in conversation.messages]
        return self.run(self.templates.render(messages, [tool.for_template() for tool in conversation.tools]))

    def open_endings(self, tools, effort):
        """How a prompt ends after the two plainest things that a model answers: a question, and a result."""
        asked = self.prompt([QUESTION], tools, effort).rpartition("Q1")[2]
        answered = self.prompt([QUESTION, calling("a1b2c3d4e"), result("a1b2c3d4e")], tools, effort)
        closed = self.run(
            self.templates.render([{"role": "user", "content": "Q1"}], None, {"add_generation_prompt": False})
        )
        opening = asked[len(commonprefix([asked, closed.rpartition("Q1")[2]])) :]  # noqa: RUF071
        return opening or asked, answered.rpartition("a1b2c3d4e")[2][-16:]


@pytest.fixture(scope="module")
def open_model(real_model):
    text = load_text(Path(real_model))
    text.templates.close()

    @contextmanager
    def opened(name):
        call_format = None
        if name in TEMPLATES:
            source = TEMPLATES[name].read_text()
            control = ControlTokens([*TAG.findall(source), "[OVER]"])
            templates = ChatTemplates({"default": source}, {"bos_token": "<s>", "eos_token": "[OVER]"}, control=control)
            tokenizer = text.tokenizer  # it lacks the tokens that some formats are found by
            found = find_call_format(source, added_tokens=[each.marker for each in CALL_FORMATS.values()])
            call_format = next(each for each, form in CALL_FORMATS.items() if form is found)
        else:
            from huggingface_hub import snapshot_download

            own = load_text(Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja"], ignore_patterns="*/*")))
            templates, tokenizer = own.templates, own.tokenizer
        with asyncio.Runner() as runner, closing(templates):
            yield Model(templates, tokenizer, runner, call_format)

    return opened


@pytest.fixture(scope="module", params=[*TEMPLATES, *CHECKPOINTS])
def model(request, open_model):
    with open_model(request.param) as model:
        yield model


def test_any_history_renders_in_full_and_opens_the_models_turn(model):
    endings = {}
    for seed in range(HISTORIES):
        history = History(Random(seed))
        key = bool(history.tools), history.effort
        endings[key] = endings.get(key) or model.open_endings(TOOLS * key[0], history.effort)
        for api in APIS:
            prompt = model.prompt(history.turns, history.tools, history.effort, api)
            assert prompt.endswith(endings[key]), (seed, api, prompt[-300:])
            # A template chooses what it shows of the assistant's texts and thoughts.
            words = [turn.text for turn in history.turns if turn.role != "assistant"]
            words += [name for turn in history.turns for _, name, _ in turn.calls]
            assert [word for word in words if word not in prompt] == [], (seed, api, prompt[-900:])


def test_an_ordinary_conversation_is_not_changed(model):
    turns = [Turn("system", "S"), QUESTION, Turn("assistant", "A"), Turn("user", "Q2")]
    assert model.prompt(turns, ()) == model.unfitted(over_chat(turns))
    if not model.dialect.needs_lesson and all(model.dialect.can(each, True) for each in ("calls", "nameless result")):
        call_id = "functions.look:0" if model.dialect.format.history_id else "a1b2c3d4e"
        turns += [calling(call_id), result(call_id)]
        assert model.prompt(turns[1:]) == model.unfitted(over_chat(turns[1:], TOOLS))


@pytest.mark.parametrize("opening", [[QUESTION], [Turn("system", "S"), Turn("assistant", "Hello")]])
def test_each_step_of_an_agent_keeps_the_prompt_before_it(model, opening):
    turns, before = list(opening), ""
    for step in "abc":
        turns += [calling(f"{step}1", f"{step}2", text="Wait", thought="Hm"), result(f"{step}2"), result(f"{step}1")]
        prompt = model.prompt(turns)
        assert prompt.startswith(before)
        before = prompt[: prompt.rindex("from ")]


def test_the_model_can_tell_whose_result_is_whose(model):
    prompt = model.prompt(
        [QUESTION, calling("a1b2c3d4e", "b1b2c3d4e", "c1b2c3d4e"), result("c1b2c3d4e"), result("a1b2c3d4e")]
    )
    if not model.dialect.can("result ids", True):
        assert re.findall(r"from [abc](?=1)|no result", prompt) == ["from a", "no result", "from c"]


@pytest.mark.parametrize("raw", [False, True], ids=["parsed", "raw"])
def test_our_own_replies_are_taken_back(model, raw):
    conversation = replace(over_chat([QUESTION], TOOLS), separate_reasoning=not raw)
    shape, form = model.prepare(conversation)[1], model.dialect.format
    thought, tags = "", shape.thought
    if tags and shape.stage in ("start", "thought"):
        thought = f"{tags.opening * (shape.stage == 'start')}\nHm\n{tags.closing}{tags.then}"
    header = next(iter(form.before_text), "")
    call = form.write([Call(None, "look", {"city": "Paris"})])
    for written, word in ((f"{thought}{header}Sunny", "Sunny"), (thought + call, "Paris")):
        for end in (len(written), len(written) - 3, len(thought) // 2 + 1, thought.find("Hm") + 2):  # or cut short
            reasoning, text, calls, _ = read(shape, written[:end])
            reply = Turn("assistant", text, reasoning, [("call_1", *each) for each in calls])
            for api in APIS:
                prompt = model.prompt([QUESTION, reply, result("call_1") if calls else Turn("user", "Q2")], api=api)
                assert prompt.endswith(model.open_endings(TOOLS, None))
                assert end < len(written) or word in prompt
                if not calls and text:
                    model.prompt([QUESTION, reply], api=api)  # to be continued


def test_arguments_reach_a_template_as_json_text_if_it_takes_no_object(open_model):
    with open_model("arguments-as-text") as model:
        prompt = model.prompt([QUESTION, calling("a"), result("a")])
    assert prompt.endswith(
        '<｜tool▁sep｜>{"city": "in a"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>[OVER]<｜out｜>from a<｜back｜>'
    )
    assert "<｜calling｜>" in prompt


def test_calls_are_written_as_text_where_a_template_frames_only_the_first(open_model, tmp_path, monkeypatch):
    source = TEMPLATES["arguments-as-text"].read_text().replace("{% set ns.framed = false %}", "")
    monkeypatch.setitem(TEMPLATES, "once", tmp_path / "once.jinja")
    TEMPLATES["once"].write_text(source)
    with open_model("once") as model:
        prompt = model.prompt([QUESTION, calling("a"), result("a"), calling("b"), result("b")])
    turns = re.findall(r"<｜tool▁calls▁begin｜>.*?in (.).*?<｜out｜>from (.)", prompt.partition("Q1")[2])
    assert turns == [("a", "a"), ("b", "b")]


def test_ids_become_names_and_numbers_where_the_model_copies_them(open_model):
    turns = [QUESTION, calling("a", "b"), result("b"), result("a"), calling("a", "a"), result("a"), result("a")]
    with open_model("names-in-ids") as model:
        for api in APIS:
            shown = re.findall(r"functions\.look:(\d)\D*?(in|from) (.)", model.prompt(turns, api=api))
            assert list(map("".join, shown)) == ["0ina", "1inb", "1fromb", "0froma", "2ina", "3ina", "2froma", "3froma"]


def test_a_text_beside_a_call_stays_inside_the_open_turn(open_model):
    with open_model("results-inside-the-turn") as model:
        for said in ([calling("a", text="Wait")], [Turn("assistant", "Wait"), calling("a")]):
            turns = [QUESTION, *said, result("a")]
            assert re.fullmatch(
                r"(?!.*<turn\|>).*Wait.*from a.*", model.prompt(turns).rpartition("<|turn>assistant")[2]
            )
            assert "Wait" in model.prompt([*turns, Turn("assistant", "A"), Turn("user", "Q2")])


def test_a_thought_that_the_template_strips_can_be_continued(open_model):
    with open_model("results-inside-the-turn") as model:
        prompt, shape = model.prepare(over_chat([QUESTION, Turn("assistant", "<|channel>thought\nNot <turn|>")]))
    assert prompt.endswith("assistant:<|channel>thought\nNot <turn|>") and shape.stage == "thought"
    assert prompt[prompt.starts[-1] : prompt.stops[-1]] == "<|channel>"


def test_an_effort_becomes_the_nearest_that_the_template_knows(open_model):
    nearest = {"none": "none", "minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    with open_model("needs-a-question") as model:
        assert {each: model.prompt([QUESTION], (), each).split()[0][7:] for each in nearest} == nearest


def test_a_schema_that_the_template_fails_on_is_still_shown(open_model):
    tool = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 1, "description": "Count"}}}}
    with open_model("channels") as model:
        assert 'n? // Count {"enum": [1, 2], "default": 1}' in model.prompt([QUESTION], [tool])
