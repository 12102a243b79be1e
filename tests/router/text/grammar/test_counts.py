"""Large counts of characters stay exact, or are checked afterwards, and grow no lexer."""

import asyncio
import json
from contextlib import closing

import pytest

from lockstep.router.text.grammar import Grammar, lane
from lockstep.router.text.grammar.compiler import GrammarCompiler
from lockstep.router.text.loading import load_text
from tests.router.text.grammar.test_grammar import VOCAB_SIZE, Grammars


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return load_text(real_model).tokenizer


def allows(mask, token_id):
    return bool(mask[token_id >> 3] >> (token_id & 7) & 1)


@pytest.mark.parametrize(
    ("count", "least", "most"),
    [
        ("5000", 5000, 5000),
        ("0,4352", 0, 4352),
        ("300,4500", 300, 4500),
        ("4100,4110", 4100, 4110),
        ("4200,", 4200, 9999),
    ],
)
def test_a_long_run_has_its_exact_bounds(tokenizer, count, least, most):
    one, three = tokenizer.token_to_id("a"), tokenizer.token_to_id("the")
    edges = {edge + step for edge in (0, 256, least, least + 256, most - 256, most) for step in range(-3, 2)}
    with closing(Grammars(tokenizer)) as start:
        state = start("regex", f"[a-z/]{{{count}}}")
        for length in range(min(most, 5000) + 1):
            if length in edges:
                [mask] = state.masks([])
                found = [allows(mask, each) for each in (min(tokenizer.eos_ids), one, three)]
                assert found == [length >= least, length < most, length + 3 <= most], length
            state.advance(one)


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("json_schema", json.dumps({"type": "string", "minLength": 10, "maxLength": 100_000})),
        Grammar("json_schema", json.dumps({"type": "string", "pattern": "^[a-z ]{1,100000}$"})),
        Grammar("regex", '[" a-z]{100000}'),
    ],
)
def test_long_answers_need_no_matcher_to_be_built_again(tokenizer, monkeypatch, grammar):
    async def answer(state):
        state.advance(tokenizer.token_to_id('"'))
        for _ in range(400):
            assert allows((await state.masks([]))[0], word)
            state.advance(word)

    async def scenario():
        await asyncio.gather(*[answer(*await compiler.compile(grammar)) for _ in range(2)])

    word = max(tokenizer.encode(" international information", False), key=lambda each: len(tokenizer.token_bytes[each]))
    built, tokens = [], lane._Host.tokens
    monkeypatch.setattr(lane._Host, "tokens", lambda *call: built.append(len(tokens(*call))) or tokens(*call))
    with closing(GrammarCompiler(tokenizer, VOCAB_SIZE)) as compiler:
        asyncio.run(scenario())
    assert max(built) < 100
