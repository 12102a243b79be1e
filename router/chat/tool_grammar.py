"""The llguidance grammar of a reply that may call tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.router.chat.tools import OfferedTool, ToolUse
from lockstep.router.text.tokenizer import Tokenizer

_ANYTHING = "/(?s:.*)/"


def tool_grammar(use: ToolUse, tokenizer: Tokenizer) -> str:
    """A Lark grammar under which every call names an offered tool and fits its schema.

    To llguidance an added token is no text, so each that a reply needs is named by its id: the format's markers, and
    in free text the tags, such as `<think>`, that are not special tokens.
    """
    form = use.format
    added_tokens = {text: token_id for token_id, text in tokenizer.added_tokens.items()}
    text_tags = [
        token_id
        for text, token_id in sorted(added_tokens.items())
        if text.startswith("<") and text.endswith(">") and text != form.marker and token_id not in tokenizer.special_ids
    ]

    def spell(text: str) -> str:
        markers = [marker for marker in (form.marker, form.end_marker) if marker in added_tokens]
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return " ".join(f"<[{added_tokens[part]}]>" if part in markers else _literal(part) for part in parts if part)

    more_calls = f"({spell(form.between)} call)*" if use.parallel else ""
    own_id = '/, "id": "[A-Za-z0-9]{9}"/?' if form.writes_ids else ""
    openings = [f"{spell(form.marker)} calls", *(["calls"] if form.marker_optional else [])]
    rules = [
        f"calls: {spell(form.before)} call {more_calls} {spell(form.after)}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(use.tools))),
    ]
    for index, tool in enumerate(use.tools):
        rules.append(f'call_{index}: {_literal(form.call_head(tool.name))} arguments_{index} {own_id} "}}"')
        schema = json.dumps(_arguments_schema(tool), ensure_ascii=False, separators=(",", ":"))
        rules.append(f"arguments_{index}: %json {schema}")
    if not use.required:
        openings[0] = "text | to_marker calls"
        rules += _free_text_rules(use, added_tokens, text_tags)
    return "\n".join([f"start: {' | '.join(openings)}", *rules])


def _free_text_rules(use: ToolUse, added_tokens: Mapping[str, int], tags: Sequence[int]) -> list[str]:
    """`text` is a reply without a call, and `to_marker` all of a reply up to the end of its first marker."""
    form = use.format
    marked = f"{_ANYTHING} {_literal(form.marker)}"
    bare_heads = [form.call_head(tool.name) for tool in use.tools if form.marker_optional]
    no_bare_call = f" & ~(({' | '.join(map(_literal, bare_heads))}) {_ANYTHING})" if bare_heads else ""
    # No TEXT follows another, or a marker could be spelt across the two.
    tagged = f"(TEXT? <[{','.join(map(str, tags))}]>)*" if tags else ""
    rules = [f"TEXT: /(?s:.+)/ & ~({marked} {_ANYTHING}){no_bare_call}", f"text: {tagged} TEXT?"]
    if form.marker in added_tokens:
        return [*rules, f"to_marker: text <[{added_tokens[form.marker]}]>"]
    return [*rules, f"to_marker: {tagged} spelt", "spelt[lazy]: MARKED", f"MARKED: ({marked}){no_bare_call}"]


def _arguments_schema(tool: OfferedTool) -> dict[str, Any]:
    # A function takes no argument that it does not list, though JSON Schema's default is to allow any.
    parameters = tool.parameters or {"properties": {}}
    keywords = parameters.keys()
    closed = "properties" in keywords and not keywords & {"$ref", "allOf", "anyOf", "oneOf"}
    options = {
        # The spacing of the templates' `tojson`, or none. Free whitespace lets a weak model pad without end.
        "whitespace_flexible": False,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": not tool.strict,
        "coerce_one_of": not tool.strict,
    }
    defaults = {"additionalProperties": False} if closed else {}
    return {**defaults, **parameters, "type": "object", "x-guidance": options}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
