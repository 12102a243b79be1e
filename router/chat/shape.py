"""What one reply may consist of. Its grammar allows that, and its parser reads it."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.formats import NAME, CallFormat, Spellings, ThoughtTags
from lockstep.router.text.grammar import Grammar

# Where the prompt leaves the reply: at its very start, inside the thought, after it, or inside the text.
Stage = Literal["start", "thought", "answer", "text"]


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    format: CallFormat
    stage: Stage = "start"
    continued: bool = False  # the client has begun the reply
    thought: ThoughtTags | None = None  # None: the model does not think
    budget: int | None = None
    raw: bool = False  # the thought and its tags are given out as text
    text_grammar: Grammar | None = None  # with one, the answer is such a text or calls, never both
    tools: tuple[OfferedTool, ...] = ()
    must_call: bool = False
    parallel_calls: bool = True

    @property
    def may_think(self) -> bool:
        return self.thought is not None and self.stage in ("start", "thought")

    @property
    def may_call_in_thought(self) -> bool:
        return self.may_think and bool(self.tools and self.format.end_tag) and self.budget != 0

    @property
    def loose_markers(self) -> Spellings:
        return self.format.loose_markers if self.tools else ()

    @cached_property
    def call_starts(self) -> dict[str, Spellings]:
        """For each marker, what shows that a call follows it, and that it is not merely mentioned."""
        form = self.format
        if form.never_mentioned:
            return {form.marker: ("",)}
        heads = (*self._named_heads, *form.unnamed_head)
        return {marker: form.heads_after(marker, heads) for marker in (form.marker, *self.loose_markers)}

    @property
    def before_text(self) -> Spellings:
        return () if self.stage == "text" else self.format.before_text

    @property
    def syntax(self) -> Spellings:
        """All that the parser looks for."""
        form, notation = self.format, self.format.arguments
        syntax = [*astuple(self.thought)] if self.thought else []
        if form.before_text:
            syntax += [form.marker, *form.before_text]
        if self.tools:
            syntax += [form.marker, *form.before, *form.head, *form.tail, *form.between, *form.after, notation.quote]
            syntax += self.loose_markers
            syntax += [*notation.before_key, *notation.after_key, *notation.after_value, *notation.closing]
        return tuple(syntax)

    @property
    def bare_heads(self) -> Spellings:
        """Those with which the calls may begin, without the marker."""
        form = self.format
        if not form.marker_optional or (self.stage == "text" and form.before_text):
            return ()
        if self.text_grammar and not form.before_text:
            return ()  # the text might begin in the same way
        return self._named_heads

    @cached_property
    def _named_heads(self) -> Spellings:
        form = self.format
        return tuple(head.replace(NAME, form.spell_name(tool.name)) for tool in self.tools for head in form.head)
