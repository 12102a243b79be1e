"""The grammar of a reply: a free thought, and then text, calls or both."""

from dataclasses import replace
from functools import partial

from lockstep.router.chat.argument_grammar import ArgumentGrammar
from lockstep.router.chat.formats import ThoughtTags, to_json
from lockstep.router.chat.lark import Lark, Tags, either
from lockstep.router.chat.reply_values import values_in
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.text.grammar import Grammar, ThoughtBudget

_BLANK = r"/\n{1,4}/?"  # around a thought


def reply_grammar(shape: ReplyShape, tags: Tags) -> Grammar | None:
    """None where anything may be written."""
    thought = shape.thought if shape.may_think else None
    budget = None
    if thought and shape.budget is not None:
        budget = ThoughtBudget(shape.budget, thought.opening if shape.stage == "start" else "", thought.closing)
    if not (shape.tools or budget or (shape.text_grammar and (thought or shape.before_text))):
        return shape.text_grammar

    lark = Lark(tags)
    if shape.tools:
        _add_calls(lark, shape)
    return replace(lark.finish(_start(lark, shape, thought), budget), reader=partial(values_in, shape))


def _start(lark: Lark, shape: ReplyShape, thought: ThoughtTags | None) -> str:
    if not thought:
        return _answer(lark, shape, after_thought=False)
    rest = f"{lark.free_text(thought.closing)[1]} {lark.spell((thought.then,))} {_answer(lark, shape, True)}"
    if shape.stage == "thought":
        return rest
    return f"{lark.spell((thought.opening,), lead=_BLANK)} {rest} | {_answer(lark, shape, False)}"


def _answer(lark: Lark, shape: ReplyShape, after_thought: bool) -> str:
    form, options = shape.format, []
    blank = _BLANK if shape.thought and not form.before_text else ""
    before_text = lark.spell(shape.before_text)
    if shape.tools and not shape.before_text and (shape.must_call or shape.text_grammar):
        options.append(f"{lark.spell((form.marker,), lead=blank)} {lark.spell(form.before)} calls")
    if shape.bare_heads:
        options.append("calls")
    if shape.must_call:
        return either(options)
    if shape.text_grammar:
        return either([*options, f"{blank if after_thought else ''} {before_text} {lark.part(shape.text_grammar)}"])

    # Free text must not begin like anything else that the parser looks for there.
    opening = (shape.thought.opening,) if shape.thought and shape.stage == "start" and not after_thought else ()
    taken = [*(rf"/\n*/ {to_json(each)}" for each in opening), *map(to_json, shape.bare_heads)]
    not_starting = "" if form.before_text else either(taken)
    text, marked = lark.free_text(form.marker if shape.tools else "", not_starting, opening)
    options.append(f"{before_text} {text}")
    if shape.tools:
        options.append(f"{before_text} {marked} {lark.spell(form.before)} calls")
    return either(options)


def _add_calls(lark: Lark, shape: ReplyShape) -> None:
    form = shape.format
    more = f"({lark.spell(form.between)} call)*" if shape.parallel_calls and form.between else ""
    lark.add(f"calls: call {more} {lark.spell(form.after)}")
    calls = (
        f"{lark.spell(form.head, form.spell_name(tool.name))} {ArgumentGrammar(lark, tool).write(form.arguments)}"
        for tool in shape.tools
    )
    lark.add(f"call: {either(calls)} {lark.spell(form.tail)}")
