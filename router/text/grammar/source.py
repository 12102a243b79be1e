"""Puts a grammar into llguidance's form. This runs in a helper process."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from lockstep.router.text.grammar import Grammar
from lockstep.router.text.grammar.counts import in_pieces, long_run
from lockstep.router.text.grammar.schemas import fit_schema

_MAX_FORCED_CHARS = 32 << 10
_LEAST_COUNT = re.compile(r'(?:\{|"min(?:Items|Length|Properties)":)\s*(\d+)')
_UNCOUNTABLE = re.compile(r'"\$ref"|\(\?[a-zA-Z-]*x')  # references multiply, and flag x lets a count hold spaces
_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)


def translate(grammar: Grammar) -> tuple[str, bool]:
    """Its definition, and whether that leaves out anything of a schema."""
    if grammar.kind == "json_schema":
        grammar = Grammar("lark", "start: @part0", parts=(grammar,))
    top = _definition(grammar)
    parts = [{"name": f"part{index}", **_definition(part)} for index, part in enumerate(grammar.parts)]
    relaxed = grammar.relaxed
    for part, definition in zip(grammar.parts, parts, strict=True):
        if "json_schema" in definition:
            relaxed |= fit_schema(definition["json_schema"], part.strict)
    if any(_may_force_long_text(each.get("lark_grammar") or json.dumps(each["json_schema"])) for each in (top, *parts)):
        top["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
    return json.dumps({"grammars": [top, *parts]}, allow_nan=False), relaxed


def _definition(grammar: Grammar) -> dict[str, Any]:
    source = grammar.source
    source.encode()  # refuses lone surrogates
    if grammar.kind == "json_schema":
        return {"json_schema": json.loads(source)}
    if grammar.kind == "regex" and (run := long_run(source)):
        return {"lark_grammar": f"start: {in_pieces(regex_to_lark(run.character, ''), run.least, run.most)}"}
    if grammar.kind == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(source, '')}/"}
    return {"lark_grammar": gbnf_to_lark(source) if _GBNF.search(source) else source}


def _may_force_long_text(grammar: str) -> bool:
    """Where only one text can follow, llguidance writes it all out, so as to allow only its usual tokens.

    That suits a model best, but `(a{1000}){1000}` would take the router 200 MB. A grammar that might do the like allows
    any tokens that spell the text instead.
    """
    longest = float(len(grammar))
    for count in _LEAST_COUNT.findall(grammar):
        longest = min(longest * max(float(count), 1), 2 * _MAX_FORCED_CHARS)
    return longest > _MAX_FORCED_CHARS or bool(_UNCOUNTABLE.search(grammar))
