"""Builds a template's messages for the APIs that send a turn in pieces: its thought, its texts and its calls."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lockstep.router.chat.tools import ChatMessage
from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.http.bodies import JsonObject, parse_json


def earlier_call(id: str | int | None, name: str, arguments: str | JsonObject | None) -> dict[str, Any]:
    """An entry of a `ChatMessage`'s `tool_calls`."""
    if arguments and isinstance(arguments, str):
        # A call that was cut short is no JSON, and stays the text that it is.
        with suppress(RequestError):
            arguments = parse_json(arguments.encode())
    call = {"type": "function", "function": {"name": name, "arguments": {} if arguments in (None, "") else arguments}}
    return call if id is None else {"id": str(id), **call}


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    answers: str | None = None  # a call's id

    def message(self) -> ChatMessage:
        extras = {"reasoning_content": _joined(self.thoughts), "tool_calls": self.calls, "tool_call_id": self.answers}
        return {
            "role": self.role,
            "content": _joined(self.texts),
            **{key: each for key, each in extras.items() if each},
        }


class History:
    """Pieces of one role that follow each other become one message, since many templates want roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, text: str) -> None:
        self._turn(role).texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call: dict[str, Any]) -> None:
        self._turn("assistant").calls.append(call)

    def answer(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], answers=call_id))

    def messages(self) -> list[ChatMessage]:
        if not self._turns:
            raise InvalidRequest("the conversation has no message that the model can read")
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
