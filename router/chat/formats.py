"""How each family of models writes its thoughts and calls. Its grammar, parser and writer follow from that."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from lockstep.router.chat.messages import Call, to_json

Spellings = tuple[str, ...]  # the ways to write one thing, the usual way first

# These stand, in a spelling, for the tool's name, and for an id or a number of the model's own, which is dropped.
NAME, ID, NUMBER = "{name}", "{id}", "{number}"
ID_PATTERN = "[A-Za-z0-9]{9}"
_DROPPED = {ID: ID_PATTERN, NUMBER: "[0-9]{1,6}"}
KEYWORD_PATTERN = r"""[^\s,:=<>(){}\[\]"']+"""
BARE_KEY_PATTERN = r"[^\s,:<>{}\[\]]+( [^\s,:<>{}\[\]]+)*"


@dataclass(frozen=True)
class ThoughtTags:
    opening: str
    closing: str
    then: str = ""  # follows the closing tag


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How arguments are written. The defaults are JSON's, spaced as by the templates' `tojson` or not at all.

    Free whitespace would let a weak model pad without end.
    """

    opening: Spellings = ("{",)
    before_key: Spellings = ("",)
    after_key: Spellings = (": ", ":")
    after_value: Spellings = ("",)
    # The last `after_value` may also stand inside a string, so it ends one only if one of these comes next.
    confirming: Spellings = ()
    separator: Spellings = (", ", ",")
    closing: Spellings = ("}",)
    indent: Spellings = ("",)  # before a key, an item or a closing bracket
    quote: str = '"'  # any other has no escapes, and is not put around plain keys. With none, inner values are JSON
    python: bool = False  # they are a call's keyword arguments, whose values are Python's literals or JSON's


JSON = Notation()


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A reply is `thought + text + marker + before + CALL + between + CALL ... + after`.

    A CALL is `head + arguments + tail`, or `unnamed_head + arguments + late_name + tail`.
    """

    signs: Spellings  # a template that holds all of these uses this format
    marker: str
    needs_token: bool = (
        False  # the signs count only if the marker is a token. A distilled model may have just the signs
    )
    # Each stands in its place, or a lone one starts a head that lacks it. They are text unless a call follows.
    loose_markers: Spellings = ()
    before: Spellings = ("",)
    head: Spellings = (f'{{"name": "{NAME}", "arguments": ',)
    unnamed_head: Spellings = ()
    late_name: Spellings = ()
    arguments: Notation = JSON
    encoded_arguments: bool = False  # they may also be written as a JSON string that holds their JSON
    tail: Spellings = ("}",)
    between: Spellings = ()  # none: a reply has one call at most
    after: Spellings = ("",)
    end_tag: str = ""  # what closes the marker. With one, a reply may end with calls inside its thought
    never_mentioned: bool = False  # the marker starts a call in a thought too, whatever follows it
    marker_optional: bool = False  # where no text precedes the calls
    before_text: Spellings = ()
    thought: ThoughtTags | None = None
    one_call_a_message: bool = False  # in a history
    short_ids: bool = False  # the template refuses a call id that is not of ID_PATTERN
    history_id: str = ""  # the model copies the ids of earlier calls, so they must be spelt like this

    @property
    def shares_marker(self) -> bool:
        """One marker stands before all of a reply's calls."""
        return bool(self.between) and self.marker not in self.between[0]

    @property
    def tagged_ends(self) -> Spellings:
        """Those of `after` that can end calls inside a thought."""
        return tuple(each for each in self.after if each.endswith(self.end_tag))

    def spell_name(self, name: str) -> str:
        return to_json(name)[1:-1] if f'"{NAME}"' in self.head[0] else name

    def heads_after(self, marker: str, heads: Spellings) -> Spellings:
        """What is left of them, or comes up to their end, once `marker` or a loose one has been written."""
        if self.head[0].startswith(marker):
            return tuple(head.removeprefix(marker) for head in heads)
        return tuple(before + head for before in self.before for head in heads)

    def write(self, calls: Sequence[Call]) -> str:
        written = [
            self.head[0].replace(NUMBER, str(number)).replace(NAME, self.spell_name(call.name))
            + write_value(call.arguments, self.arguments)
            + self.tail[0]
            for number, call in enumerate(calls)
        ]
        between = self.between[0] if self.between else self.marker
        return ("" if self.marker_optional else self.marker + self.before[0]) + between.join(written) + self.after[0]


def around_dropped(spelling: str) -> tuple[str, str, str]:
    """What precedes the model's own id or number, a regular expression for that, and what follows it."""
    for place, expression in _DROPPED.items():
        before, found, after = spelling.partition(place)
        if found:
            return before, expression, after
    return spelling, "", ""


def write_key(key: str, notation: Notation) -> str:
    plain = KEYWORD_PATTERN if notation.python else BARE_KEY_PATTERN
    bare = notation is not JSON and (not notation.quote or re.fullmatch(plain, key))
    return key if bare else write_value(key, notation, inner=True)


def write_value(value: Any, notation: Notation, inner: bool = False) -> str:
    if inner and notation.python:
        return str(value) if value is None or isinstance(value, bool) else to_json(value)
    if notation is JSON or (inner and not notation.quote and not isinstance(value, str)):
        return to_json(value)
    if isinstance(value, str):
        return notation.quote + value + notation.quote
    separator = notation.separator[0]
    if isinstance(value, list):
        return f"[{separator.join(write_value(item, notation, True) for item in value)}]"
    if not isinstance(value, dict):
        return to_json(value)
    before, after, end = notation.before_key[0], notation.after_key[0], notation.after_value[0]
    members = (
        f"{before}{write_key(key, notation)}{after}{write_value(item, notation, True)}{end}"
        for key, item in value.items()
    )
    return notation.opening[0] + separator.join(members) + notation.closing[0]


def _spaced(*spellings: str) -> Spellings:
    """Pieces of JSON, with and without the spaces after colons and commas."""
    spacings = product(JSON.after_key, JSON.separator)
    found = (each.replace(": ", colon).replace(", ", comma) for colon, comma in spacings for each in spellings)
    return tuple(dict.fromkeys(found))


def _json_calls(form: CallFormat) -> CallFormat:
    """With each way in which models write the object of a name and arguments."""
    keys = ("arguments", "parameters")
    return replace(
        form,
        head=_spaced(*(f'{{"name": "{NAME}", "{key}": ' for key in keys)),
        unnamed_head=_spaced(*(f'{{"{key}": ' for key in keys)),
        late_name=_spaced(f', "name": "{NAME}"'),
    )


# For a model that has no format of its own. It is taught one spelling, and held to it.
GENERIC = CallFormat(
    signs=(),
    marker="<tool_call>",
    before=("\n",),
    between=("\n</tool_call>\n<tool_call>\n",),
    after=("\n</tool_call>",),
    end_tag="</tool_call>",
)
HERMES = replace(
    _json_calls(GENERIC),
    signs=("<tool_call>",),
    before=("\n", ""),
    between=tuple("{}</tool_call>{}<tool_call>{}".format(*breaks) for breaks in product(("\n", ""), repeat=3)),
    after=("\n</tool_call>", "</tool_call>"),
)
GRANITE4 = replace(HERMES, signs=("<tool_call>", "<|start_of_role|>"), encoded_arguments=True)
QWEN_XML = replace(
    GENERIC,
    signs=("<tool_call>", "<function="),
    loose_markers=("<function=",),
    head=(f"<function={NAME}>",),
    arguments=Notation(
        opening=("",),
        before_key=("\n<parameter=",),
        after_key=(">\n",),
        after_value=("\n</parameter>", "</parameter>"),
        confirming=("\n<parameter=", "\n</function>"),
        separator=("",),
        closing=("\n</function>",),
        quote="",
    ),
    tail=("",),
    between=(*GENERIC.between, "\n</tool_call>\n\n<tool_call>\n", "\n</tool_call>\n", "\n<tool_call>\n", "\n"),
    # Nemotron ends its last call with a line break too. If that could not end the reply, it would force another call.
    after=(*GENERIC.after, "\n</tool_call>\n", ""),
)
GLM = CallFormat(
    signs=("<tool_call>", "<arg_key>"),
    marker="<tool_call>",
    head=(NAME,),
    arguments=Notation(
        opening=("",),
        before_key=("\n<arg_key>", "<arg_key>"),
        after_key=("</arg_key>\n<arg_value>", "</arg_key><arg_value>"),
        after_value=("</arg_value>",),
        separator=("",),
        closing=("\n</tool_call>", "</tool_call>"),
        quote="",
    ),
    tail=("",),
    between=("\n<tool_call>", "<tool_call>"),
    end_tag="</tool_call>",
)
GEMMA4 = CallFormat(
    signs=("<|tool_call>",),
    marker="<|tool_call>",
    head=(f"call:{NAME}",),
    arguments=Notation(after_key=(":",), separator=(",",), quote='<|"|>'),
    tail=("<tool_call|>",),
    between=("<|tool_call>",),
    end_tag="<tool_call|>",
    thought=ThoughtTags("<|channel>thought", "<channel|>"),
)
LLAMA = CallFormat(
    signs=("<|start_header_id|>", '"parameters": '),
    marker="<|python_tag|>",
    head=_spaced(
        *(
            f'{{{kind}"name": "{NAME}", "{key}": '
            for kind in ("", '"type": "function", ')
            for key in ("parameters", "arguments")
        )
    ),
    between=("; ", ";"),
    marker_optional=True,
    one_call_a_message=True,
)
MISTRAL = _json_calls(
    CallFormat(
        signs=("[TOOL_CALLS]",),
        marker="[TOOL_CALLS]",
        before=("[", " ["),
        tail=("}", *_spaced(f', "id": "{ID}"}}')),
        between=JSON.separator,
        after=("]",),
        short_ids=True,
    )
)
MISTRAL_ARGS = CallFormat(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    marker="[TOOL_CALLS]",
    head=(f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]"),
    tail=("",),
    between=("[TOOL_CALLS]",),
    short_ids=True,
)
GRANITE = _json_calls(
    CallFormat(
        signs=("<|tool_call|>",),
        marker="<|tool_call|>",
        loose_markers=("<tool_call>", "<function_call>"),
        before=("[", " [", "\n["),
        between=JSON.separator,
        after=("]",),
    )
)
DEEPSEEK_V31 = CallFormat(
    signs=("<｜tool▁calls▁begin｜>",),
    marker="<｜tool▁calls▁begin｜>",
    needs_token=True,
    head=(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",),
    tail=("<｜tool▁call▁end｜>",),
    between=("", "\n"),
    after=("<｜tool▁calls▁end｜>",),
    end_tag="<｜tool▁calls▁end｜>",
    never_mentioned=True,
)
DEEPSEEK = replace(
    DEEPSEEK_V31,
    signs=(*DEEPSEEK_V31.signs, "```json"),
    head=(f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",),
    tail=("\n```<｜tool▁call▁end｜>",),
    between=("\n", ""),
)
KIMI = CallFormat(
    signs=("<|tool_calls_section_begin|>",),
    marker="<|tool_calls_section_begin|>",
    head=(f"<|tool_call_begin|>functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>",),
    tail=("<|tool_call_end|>",),
    between=("",),
    after=("<|tool_calls_section_end|>",),
    end_tag="<|tool_calls_section_end|>",
    never_mentioned=True,
    history_id=f"functions.{NAME}:{NUMBER}",
)
NEMOTRON = _json_calls(
    CallFormat(
        signs=("<TOOLCALL>",),
        marker="<TOOLCALL>",
        before=("[",),
        between=JSON.separator,
        after=("]</TOOLCALL>", "]</TOOLCALL>\n"),
        end_tag="</TOOLCALL>",
    )
)
LFM2 = CallFormat(
    signs=("List of tools: ",),  # the first templates show no calls
    marker="<|tool_call_start|>",
    needs_token=True,
    before=("[",),
    head=(NAME,),
    arguments=Notation(opening=("(",), after_key=("=",), closing=(")",), python=True),
    tail=("",),
    between=JSON.separator,
    after=("]<|tool_call_end|>",),
    end_tag="<|tool_call_end|>",
)
_JSON_FOLLOWS = (" json<|message|>", " <|constrain|>json<|message|>", "<|constrain|>json<|message|>", "<|message|>")
HARMONY = CallFormat(
    signs=("<|channel|>", "<|message|>"),
    marker="<|end|><|start|>assistant",
    head=tuple(
        recipient + kind
        for recipient in (f" to=functions.{NAME}<|channel|>commentary", f"<|channel|>commentary to=functions.{NAME}")
        for kind in _JSON_FOLLOWS
    ),
    tail=("",),
    marker_optional=True,
    before_text=(*(f"<|channel|>final{kind}" for kind in _JSON_FOLLOWS[::-1]), "<|channel|>commentary<|message|>"),
    thought=ThoughtTags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    one_call_a_message=True,
)

# A template gets the first that fits.
CALL_FORMATS = {
    "harmony": HARMONY,
    "gemma4": GEMMA4,
    "deepseek": DEEPSEEK,
    "deepseek-v3.1": DEEPSEEK_V31,
    "kimi": KIMI,
    "lfm2": LFM2,
    "nemotron": NEMOTRON,
    "glm": GLM,
    "qwen-xml": QWEN_XML,
    "granite4": GRANITE4,
    "hermes": HERMES,
    "mistral-args": MISTRAL_ARGS,
    "mistral": MISTRAL,
    "granite": GRANITE,
    "llama": LLAMA,
    "generic": GENERIC,
}
# Later or other models of those families, by a sign of their templates, whose calls no format here reads.
UNREAD_FORMATS = {"｜DSML｜": "DeepSeek's DSML", "<|open|>": "Kimi K3's", "<|role_sep|>": "GigaChat's"}
THOUGHT_TAGS = (ThoughtTags("<think>", "</think>"), ThoughtTags("[THINK]", "[/THINK]"))


def find_call_format(*templates: str, added_tokens: Container[str]) -> CallFormat:
    """That of the first template which has one."""
    forms = [form for form in CALL_FORMATS.values() if form.marker in added_tokens or not form.needs_token]
    found = (form for text in templates for form in forms if all(sign in text for sign in form.signs))
    return next((form for form in found if form is not GENERIC), GENERIC)


def find_unread_format(*templates: str) -> str | None:
    return next((name for sign, name in UNREAD_FORMATS.items() if any(sign in text for text in templates)), None)


def find_thought_tags(form: CallFormat, *templates: str) -> ThoughtTags | None:
    found = (tags for text in templates for tags in THOUGHT_TAGS if tags.opening in text or tags.closing in text)
    return form.thought or next(found, None)
