"""Finds out which histories and reasoning efforts a chat template takes, by rendering some."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Literal

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.messages import Call, Message, plain, said
from lockstep.router.errors import TemplateError
from lockstep.router.text.chat_templates import ChatTemplates

Ability = Literal[
    "bare tool", "system", "late system", "system last", "system throughout", "no user", "assistant first",
    "repeated role", "repeated assistant", "empty text", "calls", "several calls", "any id", "any arguments",
    "text beside calls", "thought beside calls", "unanswered call", "results", "nameless result", "stray result",
    "result ids", "object arguments",
]  # fmt: skip
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def _user(word: int) -> Message:
    return said("user", f"PROBE_{word}")


def _assistant(word: int) -> Message:
    return said("assistant", f"PROBE_{word}")


def _calling(*calls: Call) -> Message:
    return Message("assistant", calls=calls)


def _calls_as_text(message: Message) -> Message:
    return message._replace(content=message.content + plain(" ".join(call.name for call in message.calls)), calls=())


_SYSTEM, _QUESTION = said("system", "PROBE_0"), _user(1)
# The word is in the arguments too, since Kimi's template leaves the name to the id.
_CALL, _OTHER_CALL = Call("a1b2c3d4e", "PROBE_2", {"a": "PROBE_2"}), Call("f5g6h7i8j", "PROBE_4", {"a": "PROBE_4"})
_CALLING = _calling(_CALL)
_RESULT = Message("tool", plain("PROBE_3"), name="f", call_id=_CALL.id)
_OTHER_RESULT = _RESULT._replace(call_id=_OTHER_CALL.id)
_ROUND_TRIP = [_QUESTION, _CALLING, _RESULT]
_FULL_TOOL = OfferedTool(name="f", description="", parameters={"type": "object", "properties": {}})
# A template is able if it renders each conversation, and those of its words in their order.
_PROBES: list[tuple[Ability, list[Message], str]] = [
    ("bare tool", [_QUESTION], "1"),
    ("system", [_SYSTEM, _QUESTION], "01"),
    ("late system", [_QUESTION, said("system", "PROBE_2"), _user(3)], "123"),
    ("late system", [_SYSTEM, said("system", "PROBE_2"), _user(3)], "023"),
    ("no user", [_SYSTEM], "0"),
    ("assistant first", [_assistant(0), _QUESTION], "01"),
    ("repeated role", [_QUESTION, _user(2)], "12"),
    ("empty text", [Message("user"), Message("assistant"), _QUESTION], "1"),
    ("several calls", [_QUESTION, _calling(_CALL, _OTHER_CALL), _RESULT, _OTHER_RESULT], "24"),
    ("any id", [_QUESTION, _calling(_CALL._replace(id="call_1")), _RESULT._replace(call_id="call_1")], ""),
    ("any arguments", [_QUESTION, _calling(_CALL._replace(arguments='{"a')), _RESULT], ""),
    ("any arguments", [_QUESTION, _calling(_CALL._replace(arguments=[1])), _RESULT], ""),
    ("thought beside calls", [_QUESTION, _CALLING._replace(thought="PROBE_4"), _RESULT], "43"),
    ("unanswered call", [_QUESTION, _CALLING, _user(3)], "23"),
    ("results", _ROUND_TRIP, "13"),
    ("nameless result", [_QUESTION, _CALLING, _RESULT._replace(name=None)], ""),
    ("stray result", [_RESULT, _user(4)], "34"),
    ("stray result", [_QUESTION, _assistant(2), _RESULT, _assistant(4), _user(5)], "12345"),
    ("result ids", [_QUESTION, _CALLING, _RESULT._replace(call_id="PROBE_444")], "4"),
]  # fmt: skip
# Each with the index of the message that gets an image.
_IMAGE_PROBES = [
    ([_QUESTION], 0),
    ([_SYSTEM, _QUESTION], 0),
    ([_QUESTION, _assistant(2), _user(3)], 1),
    (_ROUND_TRIP, 2),
]


@dataclass(frozen=True)
class Prober:
    """A template that needs variables to render at all is taken to be able."""

    templates: ChatTemplates
    with_tools: bool
    fit: Callable[[Message], Message] = lambda message: message

    async def lacks(self) -> set[Ability]:
        if not await self._shows([_QUESTION], "1"):
            return set()
        if await self._shows_calls():
            return await self._other_lacks()
        # The rest is probed with calls in the form that the template will get.
        if await (encoded := replace(self, fit=Message.with_json_arguments))._shows_calls():
            return {"object arguments", *await encoded._other_lacks()}
        return {"calls", *await replace(self, fit=_calls_as_text)._other_lacks()}

    async def _shows_calls(self) -> bool:
        """DeepSeek R1's first template opens the model's turn only for a conversation's first calls."""
        if not await self._shows(_ROUND_TRIP, "12"):
            return False
        speaking = _CALLING._replace(content=plain("PROBE_4"))
        prompt = await self._render([_QUESTION, speaking, _RESULT, speaking, _RESULT])
        return prompt.count("PROBE_4") != 1

    async def _other_lacks(self) -> set[Ability]:
        lacks = await self._misframed()
        for ability, messages, words in _PROBES:
            tool = OfferedTool(name="f") if ability == "bare tool" else _FULL_TOOL
            if not await self._shows(messages, words, tool):
                lacks.add(ability)
        # Some take the first message for the user's, whatever it is.
        if not await self._shows([_CALLING, _RESULT, _user(4)], "24"):
            lacks.add("assistant first")
        return lacks

    async def efforts(self) -> tuple[str, ...]:
        if not await self._render([_QUESTION]):
            return EFFORTS
        return tuple([each for each in EFFORTS if await self._render([_QUESTION], **effort_variables(each))])

    async def shows_images(self, marker: str) -> set[str]:
        """The roles whose image parts it writes as that token, with the texts beside them."""
        parts = [{"type": "text", "text": "PROBE_5"}, {"type": "image"}, {"type": "text", "text": "PROBE_6"}]
        roles = set()
        for messages, index in _IMAGE_PROBES:
            entries = [message.for_template() for message in messages]
            entries[index]["content"] = parts
            prompt = await self._render_entries(entries, _FULL_TOOL, {})
            if prompt.count(marker) == prompt.count("PROBE_5") == prompt.count("PROBE_6") == 1:
                roles.add(messages[index].role)
        return roles

    async def _misframed(self) -> set[Ability]:
        """Where a template refuses nothing, but frames a turn wrongly or leaves none open."""
        closed, opened = [await self._render([_QUESTION], add_generation_prompt=each) for each in (False, True)]
        opening = opened[len(commonprefix([closed, opened])) :]  # noqa: RUF071
        after_call = await self._render([_QUESTION, _CALLING])
        after_system = [await self._render([*before, _SYSTEM]) for before in ([], [_QUESTION])]
        continued = await self._render([_SYSTEM, _QUESTION, _assistant(2)])
        bare = await self._render(_ROUND_TRIP)
        with_text = await self._render([_QUESTION, _CALLING._replace(content=plain("PROBE_4")), _RESULT])
        gaps = re.split("PROBE_[234]", await self._render([_QUESTION, _assistant(2), _assistant(3), _user(4)]))
        verdicts: dict[Ability, bool] = {
            "unanswered call": bool(opening) and after_call.endswith(opening),
            "system last": bool(opening) and all(each.endswith(opening) for each in after_system if each),
            "system throughout": not continued or "PROBE_0" in continued,
            "text beside calls": with_text.partition("PROBE_3")[2] == bare.partition("PROBE_3")[2],
            "repeated assistant": len(gaps) == 4 and not gaps[2].startswith(gaps[1]),
        }
        return {ability for ability, is_able in verdicts.items() if not is_able}

    async def _shows(self, messages: Sequence[Message], words: str, tool: OfferedTool = _FULL_TOOL) -> bool:
        prompt = await self._render(messages, tool)
        return bool(prompt and re.search(".*".join(f"PROBE_{word}" for word in words), prompt, re.DOTALL))

    async def _render(self, messages: Sequence[Message], tool: OfferedTool = _FULL_TOOL, **variables: Any) -> str:
        """Empty if the template refuses."""
        return await self._render_entries([self.fit(each).for_template() for each in messages], tool, variables)

    async def _render_entries(self, entries: list[dict[str, Any]], tool: OfferedTool, variables: dict[str, Any]) -> str:
        try:
            return await self.templates.render(entries, [tool.for_template()] * self.with_tools, variables)
        except TemplateError:
            return ""


def effort_variables(effort: str) -> dict[str, Any]:
    """Templates disagree on the switch's name."""
    return {"reasoning_effort": effort, **dict.fromkeys(("enable_thinking", "thinking"), effort != "none")}
