"""Puts a grammar into llguidance's own form. This runs in the sandbox process, which finds out what that costs."""

import json

from llguidance import LLMatcher, LLParserLimits

from lockstep.router.limits import MAX_JSON_WHITESPACE

PARSER_LIMITS = LLParserLimits(verbose_errors=False)


def translate(kind: str, source: str) -> str:
    source.encode()  # refuses lone surrogates
    if kind == "regex":
        grammar = LLMatcher.grammar_from_regex(source)
    elif kind == "lark":
        grammar = LLMatcher.grammar_from_lark(source)
    else:
        grammar = _from_schema(source)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=PARSER_LIMITS)
    if failed:
        raise ValueError(messages[0])
    return grammar


def _from_schema(source: str) -> str:
    schema = json.loads(source)
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    whitespace = rf"[\x20\x0A\x0D\x09]{{1,{MAX_JSON_WHITESPACE}}}"
    return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": whitespace})
