"""Rewrites a conversation, whichever server wrote it, into a form that the model's template renders in full.

A step is taken only where the template needs it. While an agent adds calls and results, no step changes what came
before, so its history stays cached.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.exchanges import paired, with_ids, with_numbered_ids
from lockstep.router.chat.formats import JSON, CallFormat, ThoughtTags
from lockstep.router.chat.known_formats import GENERIC, THOUGHT_TAGS
from lockstep.router.chat.messages import Call, Message, join_roles, joined, plain, to_json
from lockstep.router.chat.probes import Ability

_GENERIC_CALL = '<tool_call>\n{"name": <function name>, "arguments": <arguments as a JSON object>}\n</tool_call>'
_EXAMPLE_CALL = Call(None, "function_name", {"argument_name": "value"})
_TAGGED_RESULT = ("<tool_response>\n", "\n</tool_response>")
# A model that never learnt tools imitates such tags, and repeats the result or the call unless it is told to answer.
_PLAIN_RESULT = ("The function returned:\n", "")
_AFTER_RESULTS = "Now use that to answer my question in plain words."
_NOTHING = plain("...")


def fit_history(history: Sequence[Message], dialect: Dialect, with_tools: bool, opens_turn: bool) -> list[Message]:
    """`opens_turn` is false if the client wants the prompt to end with the last message."""
    can = partial(dialect.can, with_tools=with_tools)
    messages = list(_with_raw_thoughts(history, dialect))
    if messages and messages[0].role == "system" and not can("system"):
        messages[0] = messages[0]._replace(role="user")
    if not can("late system"):
        messages = _without_late_system(messages)
    if not can("repeated assistant"):
        messages = list(_with_assistant_joined(messages))
    if any(message.calls or message.role == "tool" for message in messages):
        messages = _fit_calls(messages, dialect, can, opens_turn)
    messages = _with_opening_user(messages, can, needs_one=with_tools and dialect.needs_lesson)
    if opens_turn and messages and messages[-1].role == "system" and not can("system last"):
        messages.append(Message("user"))
    if not can("repeated role"):
        messages = _alternating(messages)
    if not can("system throughout"):
        messages = _with_system_kept(messages)
    return messages if can("empty text") else _without_empty_text(messages)


def _fit_calls(
    messages: list[Message], dialect: Dialect, can: Callable[[Ability], bool], opens_turn: bool
) -> list[Message]:
    form = dialect.format
    results_as_text = form is GENERIC or not can("results")
    calls_as_text = results_as_text or not can("calls")
    one_at_a_time = not calls_as_text and (form.one_call_a_message or not can("several calls"))
    takes: dict[Ability, bool] = {
        "unanswered call": can("unanswered call") and not (calls_as_text or one_at_a_time),
        "stray result": results_as_text or (can("stray result") and can("repeated role") and not one_at_a_time),
    }
    messages = list(with_ids(messages, short=form.short_ids or not can("any id")))
    if form.history_id:
        messages = list(with_numbered_ids(messages, form.history_id))
    messages = list(paired(messages, lambda ability: takes.get(ability, can(ability)), opens_turn))
    # Only JSON can show arguments that are no object, as those of a call that was cut short.
    if form.arguments is not JSON or not (calls_as_text or can("any arguments")):
        messages = [_with_object_arguments(message) if message.calls else message for message in messages]
    if calls_as_text:
        messages = [_calls_as_text(message, dialect) if message.calls else message for message in messages]
        return list(_results_as_text(messages, dialect)) if results_as_text else messages
    if not can("object arguments"):
        messages = [message.with_json_arguments() for message in messages]
    if not can("text beside calls"):
        messages = list(_without_text_beside_calls(messages, as_thought=can("thought beside calls")))
    return list(_one_call_at_a_time(messages, form)) if one_at_a_time else messages


def fit_tools(tools: Sequence[OfferedTool], dialect: Dialect) -> Sequence[OfferedTool]:
    if dialect.can("bare tool", True) or all(None not in (tool.description, tool.parameters) for tool in tools):
        return tools
    none = {"type": "object", "properties": {}}
    return [replace(tool, description=tool.description or "", parameters=tool.parameters or none) for tool in tools]


def explain_tools(first: Message, tools: Sequence[OfferedTool], dialect: Dialect) -> Message:
    """Teaches the format, and lists the tools if the template will not.

    This joins the first message, since not every template has a system role, and so that it stays in the prefix cache
    from turn to turn.
    """
    listing = "You can call these functions:\n" + "".join(f"{to_json(tool.for_template())}\n" for tool in tools)
    call = dialect.mark(_GENERIC_CALL) if dialect.format is GENERIC else dialect.write_calls([_EXAMPLE_CALL])
    lesson = f"To call a function, reply with its name and arguments in this form, once for each call:\n{call}"
    lesson = lesson if dialect.lists_tools else listing + lesson
    return first.framed(after=f"\n\n{lesson}") if first.role == "system" else first.framed(before=f"{lesson}\n\n")


def _with_raw_thoughts(history: Sequence[Message], dialect: Dialect) -> Iterator[Message]:
    """A reply may come back with its thought in its text. The two tags of that thought stay control tokens."""
    tags = dialect.thought or THOUGHT_TAGS[0]
    opening, closing = dialect.mark(tags.opening), dialect.mark(tags.closing)
    syntax = re.compile("|".join(map(re.escape, (tags.opening, tags.closing, *dialect.format.before_text))))
    for message in history:
        if message.role != "assistant" or message.thought or not syntax.search(message.text) or message.images:
            yield message
        elif tags.then:
            yield _with_thought_apart(message, tags, dialect.format)
        else:
            thought, closed, text = message.text.partition(tags.closing)
            marked = thought.replace(tags.opening, opening, 1) + (closed and closing) + text
            yield message._replace(content=plain(marked))


def _with_thought_apart(message: Message, tags: ThoughtTags, form: CallFormat) -> Message:
    """Where a thought is a turn of its own, only the template may write its tags."""
    text, thought = message.text, message.thought
    if text.startswith(tags.opening):
        thought, _, text = text.removeprefix(tags.opening).partition(tags.closing)
        text = text.removeprefix(tags.then)
    header = next(filter(text.startswith, form.before_text), "")
    return message._replace(content=plain(text.removeprefix(header)), thought=thought)


def _without_late_system(messages: list[Message]) -> list[Message]:
    """Those that open the conversation become one, and the others are said by the user, in their place."""
    count = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    opening = [messages[0]._replace(content=joined(each.content for each in messages[:count]))] if count else []
    return opening + [each._replace(role="user") if each.role == "system" else each for each in messages[count:]]


def _with_assistant_joined(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "assistant":
            yield from join_roles(run, pieces=True)
        else:
            yield from run


def _with_opening_user(messages: list[Message], can: Callable[[Ability], bool], needs_one: bool) -> list[Message]:
    """An empty message of the user's, where the template misses one. `needs_one` is for our lesson on tools."""
    start = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    if not messages or any(message.role == "user" for message in messages[start : start + 1]):
        return messages
    is_missed = (start < len(messages) and not can("assistant first")) or (needs_one and not start)
    if is_missed or not (can("no user") or any(message.role == "user" for message in messages)):
        return [*messages[:start], Message("user"), *messages[start:]]
    return messages


def _with_system_kept(messages: list[Message]) -> list[Message]:
    """For a template that puts the system's text into the final message, and drops it if that is not the user's."""
    asked = _last_user(messages)
    if asked is None or asked == len(messages) - 1 or messages[0].role != "system":
        return messages
    question = messages[asked]._replace(content=joined((messages[0].content, messages[asked].content)))
    return [*messages[1:asked], question, *messages[asked + 1 :]]


def _last_user(messages: list[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), None)


def _without_empty_text(messages: list[Message]) -> list[Message]:
    """A final message of the assistant's stays empty, since the reply continues it."""
    count = len(messages) - any(message.role == "assistant" for message in messages[-1:])
    filled = [
        each if each.calls or each.text.strip() or each.images else each._replace(content=_NOTHING)
        for each in messages[:count]
    ]
    return filled + messages[count:]


def _with_object_arguments(message: Message) -> Message:
    calls = (call if isinstance(call.arguments, dict) else call._replace(arguments={}) for call in message.calls)
    return message._replace(calls=tuple(calls))


def _without_text_beside_calls(messages: list[Message], as_thought: bool) -> Iterator[Message]:
    """For a template that writes such a text after the results, and ends the model's turn there.

    It shows thoughts only since the user last spoke. Before that, a turn that has ended does no harm.
    """
    asked = _last_user(messages) or 0
    for index, message in enumerate(messages):
        if not (message.calls and message.content) or (as_thought and index < asked):
            yield message
        elif as_thought:
            yield _with_text_as_thought(message)
        else:
            yield from (message._replace(calls=()), Message(message.role, calls=message.calls))


def _with_text_as_thought(message: Message) -> Message:
    thought = "\n\n".join(filter(None, (message.thought, message.text)))
    return message._replace(content=message.images, thought=thought)


def _one_call_at_a_time(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    """Each is followed by its result, which such a template takes to belong to the call before it."""
    later: deque[Call] = deque()
    for message in messages:
        if message.calls:
            if form.thought and message.content and message.thought:  # it has room for only one
                message = _with_text_as_thought(message)
            later.extend(message.calls[1:])
            yield message._replace(calls=message.calls[:1])
        else:
            yield message
            if later:  # the results follow in the order of their calls
                yield Message("assistant", calls=(later.popleft(),))
    yield from (Message("assistant", calls=(call,)) for call in later)


def _calls_as_text(message: Message, dialect: Dialect) -> Message:
    written = plain(dialect.write_calls(message.calls))
    return message._replace(content=joined((message.content, written), "\n"), calls=())


def _results_as_text(messages: list[Message], dialect: Dialect) -> Iterator[Message]:
    """Each run of results becomes one user turn."""
    generic = dialect.format is GENERIC
    before, after = map(plain, _PLAIN_RESULT if generic else map(dialect.mark, _TAGGED_RESULT))
    closing = plain(_AFTER_RESULTS) if generic else ()
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            yield Message("user", joined([*(before + message.content + after for message in run), closing], "\n"))
        else:
            yield from run


def _alternating(messages: list[Message]) -> list[Message]:
    """For templates that want the user and the assistant in turn, and count no call or result as a turn."""
    turns: list[Message] = []
    for message in join_roles(messages):
        if message.role == "user" and turns and (turns[-1].role == "tool" or turns[-1].calls):
            turns.append(Message("assistant"))
        turns.append(message)
    return turns
