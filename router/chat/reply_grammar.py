"""The grammar of a reply: a free thought, and then text, calls or both."""

from dataclasses import replace
from functools import partial

from lockstep.router.chat.argument_grammar import ArgumentGrammar
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.encoded_arguments import EncodedGrammar
from lockstep.router.chat.formats import Spellings, ThoughtTags
from lockstep.router.chat.lark import Lark, Tags, either
from lockstep.router.chat.messages import to_json
from lockstep.router.chat.python_arguments import PythonGrammar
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
        if shape.may_call_in_thought:
            marker = shape.format.marker
            starts = tuple(marker + start for start in shape.call_starts[marker])
            budget = replace(budget, call_starts=starts, call_end=shape.format.end_tag)
    if not (shape.tools or budget or (shape.text_grammar and (thought or shape.before_text))):
        return shape.text_grammar

    lark = Lark(tags)
    return replace(lark.finish(_ReplyGrammar(lark, shape).start(thought), budget), reader=partial(values_in, shape))


class _ReplyGrammar:
    def __init__(self, lark: Lark, shape: ReplyShape) -> None:
        self._lark, self._shape, self._format = lark, shape, shape.format
        form = shape.format
        self._padding = "" if shape.text_grammar else lark.tags.padding
        self._arguments = {form.spell_name(tool.name): self._arguments_of(tool) for tool in shape.tools}
        if shape.tools:
            self._more = more = f"({lark.spell(form.between)} call)*" if shape.parallel_calls and form.between else ""
            lark.add(f"call: {self._call(form.head, form.unnamed_head)}")
            lark.add(f"more_calls: {more} {lark.spell(form.after)}" if more or any(form.after) else 'more_calls: ""')
            lark.add("calls: call more_calls")

    def start(self, thought: ThoughtTags | None) -> str:
        if not thought:
            return self._answer(after_thought=False)
        lark = self._lark
        answer = f"{lark.spell((thought.then,))} {self._answer(after_thought=True)}"
        if self._shape.may_call_in_thought:
            rest = self._thought_with_calls(thought.closing, answer)
        else:
            rest = f"{lark.free_text(thought.closing).up_to(thought.closing)} {answer}"
        if self._shape.stage == "thought":
            return rest
        opening = lark.spell((thought.opening,), lead=f"{self._padding} {_BLANK}")
        return f"{opening} {rest} | {self._answer(after_thought=False)}"

    def _arguments_of(self, tool: OfferedTool) -> str:
        notation = self._format.arguments
        options = [(PythonGrammar if notation.python else ArgumentGrammar)(self._lark, tool).write(notation)]
        if self._format.encoded_arguments and not tool.strict:
            options.append(EncodedGrammar(self._lark, tool).write_string())
        return self._lark.rule(either(options))

    def _thought_with_calls(self, closing: str, answer: str) -> str:
        """After a call the thought may go on, or the reply may end."""
        lark, form = self._lark, self._format
        text = lark.free_text(closing, form.marker)
        mention = None
        if not form.never_mentioned:
            mention = lark.free_text(closing, form.marker, not_starting=self._call_start(form.marker))
        marked = lark.new_name()
        more = self._more if form.shares_marker else ""
        called = lark.rule(f"{marked} {self._call_after(form.marker)} {more} {lark.spell(form.tagged_ends)}")

        def up_to(marker: str) -> str:
            return f"{called}? {text.up_to(marker)}" + (f" | {marked} {mention.up_to(marker)}" if mention else "")

        lark.add(f"{marked}: {up_to(form.marker)}")
        return f"(({up_to(closing)}) {answer} | {called} {_BLANK})"

    def _answer(self, after_thought: bool) -> str:
        lark, shape, form, options = self._lark, self._shape, self._format, []
        blank = _BLANK if shape.thought and not form.before_text else ""
        before_text = lark.spell(shape.before_text)
        if shape.tools and not shape.before_text and (shape.must_call or shape.text_grammar):
            options.append(f"{lark.spell((form.marker,), lead=blank)} {lark.spell(form.before)} calls")
            for loose in shape.loose_markers:
                options.append(f"{lark.spell((loose,), lead=blank)} {self._call_after(loose)} more_calls")
        if shape.bare_heads:
            options.append("calls")
        if shape.text_grammar and not shape.must_call:
            options.append(f"{blank if after_thought else ''} {before_text} {lark.part(shape.text_grammar)}")
        elif not shape.must_call:
            options.append(f"{before_text} {self._text_and_calls(after_thought)}")
        return either(options)

    def _text_and_calls(self, after_thought: bool) -> str:
        lark, shape, form = self._lark, self._shape, self._format
        # Free text must not begin like anything else that the parser looks for there.
        opening = (shape.thought.opening,) if shape.thought and shape.stage == "start" and not after_thought else ()
        taken = [rf"/\n*/ {to_json(each)}" for each in opening]
        taken += [lark.texts(form.head, name) for name in self._arguments if shape.bare_heads]
        not_starting = f"{self._padding} {either(taken)}" if taken and not form.before_text else ""
        markers = (form.marker, *shape.loose_markers) if shape.tools else ()
        text = lark.free_text(*markers, not_starting=not_starting, no_tags=opening)
        if not shape.tools:
            return text.whole()
        calls = f"{lark.spell(form.before)} calls"
        options = [text.whole(), f"{text.up_to(form.marker)} {calls}"]
        if loose := shape.loose_markers:
            mention = lark.free_text(*markers, not_starting=self._call_start(loose[0]), no_tags=opening)
            endings = (
                mention.whole(),
                f"{mention.up_to(form.marker)} {calls}",
                f"{self._call_after(loose[0])} more_calls",
            )
            first, again = (either([each.up_to(marker) for marker in loose]) for each in (text, mention))
            options.append(f"{first} ({again})* {either(endings)}")
        return either(options)

    def _call_start(self, marker: str) -> str:
        """The shape's `call_starts` for that marker, as a terminal."""
        lark, form = self._lark, self._format
        starts = [lark.texts(form.heads_after(marker, form.head), name) for name in self._arguments]
        return lark.terminal(either([*starts, *map(to_json, form.heads_after(marker, form.unnamed_head))]))

    def _call_after(self, marker: str) -> str:
        form = self._format
        heads = (form.heads_after(marker, each) for each in (form.head, form.unnamed_head))
        return self._lark.rule(self._call(*heads))

    def _call(self, heads: Spellings, unnamed_heads: Spellings) -> str:
        lark, form, tools = self._lark, self._format, self._arguments.items()
        calls = [f"{lark.spell(heads, name)} {arguments}" for name, arguments in tools]
        if unnamed_heads:
            named_late = either(f"{arguments} {lark.spell(form.late_name, name)}" for name, arguments in tools)
            calls.append(f"{lark.spell(unnamed_heads)} {lark.rule(named_late)}")
        return f"{either(calls)} {lark.spell(form.tail)}"
