"""Jinja as transformers sets it up for chat templates, less what varies by chance. This runs in a helper process."""

import json
import os
import pickle
import random
import re
import time
from array import array
from collections.abc import Iterator
from datetime import UTC, date, datetime
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from lockstep.router.text.control import MARK, MARKS, NAME_MARK, ROLES, ControlTokens
from lockstep.router.text.sandbox_worker import Worker

_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,16}(?=>)", re.IGNORECASE)
_OPEN_TAG = re.compile(rf"(?<!{MARK})[<\[][^\s<>\[\]{{}}%{MARK}]*(?=\Z|[{{%])")  # the rest is added or formatted in
_ESCAPED_MARK = re.compile(r"\\\\|\\udbf[ef](?!\\ud[c-f])")
_CHARACTER = re.compile(f"[{MARK}{NAME_MARK}]*.", re.DOTALL)
_SLICE = "slice of characters"  # a filter that no template can name


class Renderer:
    def __init__(self, worker: Worker) -> None:
        self._compile = lru_cache(lambda source: _Template(source, ControlTokens(worker.ask("control_spellings"))))
        os.environ["TZ"] = "UTC0"  # the C library works out `%s` in local time
        time.tzset()

    def render(self, source: str, variables: dict[str, Any], day: date, max_chars: int) -> tuple[str, bytes, bytes]:
        """The text, and the arrays of where the template's control tokens start and stop in it."""
        try:
            return self._compile(source).render(variables, day, max_chars)
        except jinja2.TemplateSyntaxError as error:
            message = f"the model's chat template is invalid at line {error.lineno}: {error.message}"
        except jinja2.TemplateError as error:
            message = str(error)
        raise jinja2.TemplateError(MARKS.sub("", message))


class _Template:
    def __init__(self, source: str, control: ControlTokens) -> None:
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols])
        environment.filters |= {"tojson": _to_json, _SLICE: _slice}
        environment.globals["raise_exception"] = _raise_exception
        self._source, self._control = source, control
        tree = _FixedSlices().visit(environment.parse(source)).set_environment(environment)
        self._named = _mark_literals(tree, control)
        self._template = environment.from_string(tree)

    def render(self, variables: dict[str, Any], day: date, max_chars: int) -> tuple[str, bytes, bytes]:
        parts, marks, size = [], [], 0
        for output in self._generate(variables, day):
            for part in MARKS.split(output) if MARK in output or NAME_MARK in output else (output,):
                if part in (MARK, NAME_MARK):
                    marks.append((size, part == MARK))
                elif part:
                    parts.append(part)
                    size += len(part)
            if size > max_chars:
                raise jinja2.TemplateError(f"its output is longer than the limit of {max_chars} characters")
        text, starts, stops = "".join(parts), array("I"), array("I")
        for start, any_token in marks:
            token = self._control.at(text, start)
            if token and (any_token or token in self._named) and (not stops or start >= stops[-1]):
                starts.append(start)
                stops.append(start + len(token))
        return text, starts.tobytes(), stops.tobytes()

    def _generate(self, variables: dict[str, Any], day: date) -> Iterator[str]:
        random.seed(0)  # for the `random` filter and `lipsum`
        now = datetime(day.year, day.month, day.day, tzinfo=UTC)
        quoted = cache(partial(_addresses_in, (self._source, variables)))
        for part in self._template.generate({"strftime_now": now.strftime, **variables}):
            # A template that prints a method, as `schema.items` is, would print where it lies in memory.
            if " at 0x" in part or " AT 0X" in part:
                part = _ADDRESS.sub(lambda match: match[0] if match[0].lower() in quoted() else "", part)
            yield part


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("-")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """A difference of keys is a set, whose order would change with each process."""
        result = super().call_binop(context, operator, left, right)
        return dict.fromkeys(sorted(result, key=repr)).keys() if isinstance(result, set) else result


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _FixedSlices(NodeTransformer):
    """Marks lengthen a text, so `content[7:]` would no longer cut a whole `<think>` off."""

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if not isinstance(cut := node.arg, nodes.Slice) or cut.step:
            return node
        try:
            bounds = [nodes.Const(each and each.as_const()) for each in (cut.start, cut.stop)]
        except nodes.Impossible:
            return node  # it is measured on the marked text
        return nodes.Filter(node.node, _SLICE, bounds, [], None, None).set_lineno(node.lineno)


def _slice(value: Any, start: int | None, stop: int | None) -> Any:
    marked = isinstance(value, str) and (MARK in value or NAME_MARK in value)
    return "".join(_CHARACTER.findall(value)[start:stop]) if marked else value[start:stop]


def _mark_literals(tree: nodes.Template, control: ControlTokens) -> set[str]:
    """Marks each control token, and each beginning of one. Returns those that a bare bracket may begin.

    What follows a bare bracket may be a client's, as in `'<' ~ key ~ '>'`. So it must be a role, or, after more than
    one character, a word of the template's own.
    """
    constants = [node for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    words = {node.value for node in constants}
    names = {token: match for token in control.spellings if (match := re.fullmatch(r"(\W+)(\w+)\W+", token))}
    named = {
        token for token, name in names.items() if name[2].lower() in ROLES or (len(name[1]) > 1 and name[2] in words)
    }

    def begin(match: re.Match[str]) -> str:
        mark, tokens = (MARK, control.spellings) if re.search(r"\w", match[0]) else (NAME_MARK, named)
        return mark + match[0] if any(token.startswith(match[0]) for token in tokens) else match[0]

    for node in constants:
        node.value = _OPEN_TAG.sub(begin, control.mark(node.value))
    for text in tree.find_all(nodes.TemplateData):
        text.data = _OPEN_TAG.sub(begin, control.mark(text.data))
    return named


def _addresses_in(value: Any) -> set[str]:
    """Such as those of a pasted traceback."""
    return {found.decode().lower() for found in re.findall(_ADDRESS.pattern.encode(), pickle.dumps(value), re.I)}


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if ensure_ascii:
        return _ESCAPED_MARK.sub(lambda match: match[0] if match[0] == r"\\" else chr(int(match[0][2:], 16)), text)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
