"""Pairs the calls of a history with their results, as far as the model's template needs that."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from lockstep.router.chat.formats import ID_PATTERN, NAME, NUMBER
from lockstep.router.chat.messages import Message, join_roles, plain
from lockstep.router.chat.probes import Ability

_NO_RESULT = plain("[The call returned no result.]")
_STRAY_RESULT = "An earlier call returned:\n"


def with_ids(messages: Sequence[Message], short: bool) -> Iterator[Message]:
    """Gives each call an id that the template takes, and each result its call's. Results with none go by order."""

    def fitting(call_id: str) -> str:
        fits = not short or re.fullmatch(ID_PATTERN, call_id)
        return call_id if fits else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    unanswered: dict[str | None, None] = {}
    for index, message in enumerate(messages):
        if message.calls:
            calls = tuple(
                call._replace(id=fitting(call.id or f"call_{index}_{number}"))
                for number, call in enumerate(message.calls)
            )
            message = message if calls == message.calls else message._replace(calls=calls)
            unanswered = dict.fromkeys(call.id for call in calls)
        elif message.role == "tool":
            call_id = fitting(message.call_id or next(iter(unanswered), None) or "call")
            message = message if call_id == message.call_id else message._replace(call_id=call_id)
            unanswered.pop(call_id, None)
        yield message


def with_numbered_ids(messages: Sequence[Message], spelling: str) -> Iterator[Message]:
    """Each id becomes its call's name and its place among the conversation's calls."""
    numbers = count()
    renamed: dict[str | None, deque[str]] = defaultdict(deque)  # some servers give every call the same id
    for message in messages:
        if message.calls:
            calls = []
            for call in message.calls:
                renamed[call.id].clear()
            for call in message.calls:
                renamed[call.id].append(spelling.replace(NUMBER, str(next(numbers))).replace(NAME, call.name))
                calls.append(call._replace(id=renamed[call.id][-1]))
            message = message._replace(calls=tuple(calls))
        elif waiting := renamed.get(message.call_id):
            message = message._replace(call_id=waiting.popleft())
        yield message


def paired(messages: Sequence[Message], can: Callable[[Ability], bool], opens_turn: bool) -> Iterator[Message]:
    """Puts results right after their calls and in their order, and stands in for those that are missing.

    `opens_turn` is false if the prompt is to end with the last message, whose calls then wait for their results.
    """
    is_strict = not (can("unanswered call") and can("stray result"))
    for calling, rest in _exchanges(messages, join_calls=is_strict):
        results, others = _match(calling, rest)
        has_strays = any(message.role == "tool" for message in others)
        is_tidy = not has_strays and all(message.role == "tool" for message in rest[: len(rest) - len(others)])
        is_waiting = not opens_turn and not rest and calling[-1:] == messages[-1:]
        yield from calling
        if is_waiting or (not is_strict and can("nameless result") and (can("result ids") or not is_tidy)):
            yield from rest
            continue
        # A template that shows no ids leaves the model to count, so a gap would shift the results after it.
        fills_gaps = not can("unanswered call") or any(results)
        for call, result in zip(calling[0].calls if calling else (), results, strict=True):
            if result or fills_gaps:
                result = result or Message("tool", _NO_RESULT, call_id=call.id)
                yield result if result.name or can("nameless result") else result._replace(name=call.name)
        for message in others:
            if message.role == "tool" and not (can("stray result") and can("nameless result")):
                yield Message("user", plain(_STRAY_RESULT) + message.content)
            else:
                yield message


def _exchanges(messages: Sequence[Message], join_calls: bool) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each message of the assistant's, with all that follows until its next. What precedes the first has none."""
    turn: list[Message] = []
    rest: list[Message] = []
    for message in messages:
        if message.role != "assistant":
            rest.append(message)
        elif join_calls and not rest and turn and turn[0].calls and message.calls:
            turn.append(message)
        else:
            yield list(join_roles(turn, pieces=True)), rest
            turn, rest = [message], []
    yield list(join_roles(turn, pieces=True)), rest


def _match(calling: list[Message], rest: list[Message]) -> tuple[list[Message | None], list[Message]]:
    """The result of each call, and the messages that answer none."""
    calls = calling[0].calls if calling else ()
    places: dict[str | None, deque[int]] = defaultdict(deque)  # some servers give every call the same id
    for place, call in enumerate(calls):
        places[call.id].append(place)
    results: list[Message | None] = [None] * len(calls)
    others = []
    for message in rest:
        if message.role == "tool" and (free := places.get(message.call_id)):
            results[free.popleft()] = message
        else:
            others.append(message)
    return results, others
