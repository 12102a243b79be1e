"""What a reply is made of, in the order in which the model writes it. Each API puts these into its own shapes."""

from dataclasses import dataclass
from typing import Literal

from lockstep.router.requests.request import FinishReason


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int  # among the reply's calls
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """More of the JSON arguments of the call that started last."""

    index: int
    text: str


@dataclass(slots=True)
class Finish:
    reason: FinishReason | Literal["tool_calls"]


Event = Reasoning | Text | CallStart | Arguments | Finish
