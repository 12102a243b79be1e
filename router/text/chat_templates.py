"""Turns a conversation into a prompt with the model's chat template."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

from lockstep.proto.settings import CPU_HELPER_BYTES
from lockstep.router.errors import InvalidRequest, TemplateError
from lockstep.router.limits import MAX_MESSAGES, MAX_TOOLS
from lockstep.router.text.control import ControlTokens, Prompt
from lockstep.router.text.renderers import Renderers
from lockstep.router.text.sandbox import Refused

_END_MARK = "LOCKSTEP_END_OF_MESSAGE"
_JINJA_TAG = re.compile(r"\{%.*?%\}|\{\{.*?\}\}", re.DOTALL)
_STRING_LITERAL = re.compile(r"'(?:\\.|[^'\\])*'|\"(?:\\.|[^\"\\])*\"", re.DOTALL)


class ChatTemplates:
    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        helper_bytes: int = CPU_HELPER_BYTES,
        response_template: str = "",
        control: ControlTokens | None = None,
    ) -> None:
        self.control = control or ControlTokens()
        self.response_template = response_template  # the text of the tokenizer's description of a reply
        self._sources = sources
        self._special_tokens = {name: self.control.mark(token) for name, token in special_tokens.items()}
        self._renderers = Renderers(helper_bytes, self.control)
        self._takes_only_parts = False
        self.uses_tools = _reads_tools(self.source(with_tools=True) or "")

    def source(self, with_tools: bool = False) -> str | None:
        """The template that such a conversation gets, if the model has one."""
        return (with_tools and self._sources.get("tool_use")) or self._sources.get("default")

    async def find_content_form(self) -> None:
        """Some templates for images loop over a message's parts, and would silently drop a content that is a string."""
        shown = []
        for content in ("PROBE", _as_parts("PROBE")):
            with suppress(TemplateError):
                if "PROBE" in await self.render([{"role": "user", "content": content}]):
                    shown.append(content)
        self._takes_only_parts |= bool(shown) and "PROBE" not in shown

    async def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        day: date | None = None,
    ) -> Prompt:
        """A final assistant message is continued, unless the options set `add_generation_prompt` or
        `continue_final_message` otherwise. Other options become the template's variables.

        A control token in the arguments is text, unless `control.mark` has marked it. The template's clock stands at
        the start of `day`, in UTC.
        """
        sent_options, options = options, dict(options or {})
        _check(messages, tools, options)
        source = self.source(with_tools=bool(tools))
        if not source:
            raise TemplateError(
                "the model has no chat template; send a plain prompt, or start with --chat-template, or with "
                "--tokenizer-config-path naming a config that has one"
            )
        conversation, last = list(messages), messages[-1]
        continued = is_continued(last, options)
        options.pop("continue_final_message", None)
        if continued:
            conversation[-1] = {**last, "content": f"{last['content']}{_END_MARK} "}
        if self._takes_only_parts:
            conversation = [{**each, "content": _as_parts(each["content"])} for each in conversation]
        variables = {**self._special_tokens, "documents": None, "add_generation_prompt": not continued, **options}
        variables |= {"messages": conversation, "tools": list(tools) if tools else None}
        try:
            prompt = await self._renderers.render(source, variables, day or today())
        except Refused as refusal:
            raise TemplateError(str(refusal)) from None
        if continued and last["content"] and _END_MARK not in prompt:
            # Some templates strip a thought, and with one that is still open all that follows.
            begun = await self.render([*messages[:-1], {**last, "content": ""}], tools, sent_options, day)
            return self.control.extended(begun, last["content"])
        return _cut_at_mark(prompt) if continued else prompt

    def close(self) -> None:
        self._renderers.close()


def today() -> date:
    return datetime.now(UTC).date()


def is_continued(last: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    unfinished = last.get("role") == "assistant" and not last.get("tool_calls")
    return bool(options.get("continue_final_message", unfinished and not options.get("add_generation_prompt")))


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _check(messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None, options: Mapping[str, Any]) -> None:
    if not messages:
        raise InvalidRequest("`messages` cannot be empty")
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest(f"`messages` supports up to {MAX_MESSAGES} messages. Given: {len(messages)}")
    if tools and len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` supports up to {MAX_TOOLS} tools. Given: {len(tools)}")
    for name in ("messages", "tools"):
        if name in options:
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{name}`; use the request's own field")


def _cut_at_mark(prompt: Prompt) -> Prompt:
    before, mark, after = prompt.rpartition(_END_MARK)
    if not mark:
        raise TemplateError("the template leaves out the final message, so it cannot be continued")
    # A template that trimmed the space after the mark would have trimmed the message's own.
    text = before if after.startswith(" ") else before.rstrip()
    count = bisect_right(prompt.stops, len(text))
    return Prompt(text, prompt.starts[:count], prompt.stops[:count])


def _reads_tools(source: str) -> bool:
    return any(re.search(r"(?<![.\w])tools\b", _STRING_LITERAL.sub("", tag)) for tag in _JINJA_TAG.findall(source))
