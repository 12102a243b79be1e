"""A sequence gets the masks, and the failure, that it gets alone: whatever else the helpers hold, drop or suffer."""

import asyncio
import json
import random
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest

from lockstep.router.errors import GenerationError
from lockstep.router.requests.request import Grammar
from lockstep.router.text.grammar import lane
from lockstep.router.text.grammar.compiler import GrammarCompiler
from lockstep.router.text.loading import load_text

VOCAB_SIZE = 49_152
RECORD = {
    "properties": {"name": {"type": "string", "maxLength": 30}, "kind": {"enum": ["river stone", "river light"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}
GRAMMARS = [
    Grammar("regex", r"[\w ]{100000}!"),  # its lexer grows by 90 KB for each token
    Grammar("json_schema", json.dumps({"type": "string", "minLength": 5000, "maxLength": 100_000})),
    Grammar("json_schema", json.dumps({"type": "array", "items": RECORD, "minItems": 1000})),  # with forced text
]


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return load_text(real_model).tokenizer


async def follow(state, seed, length, drafting=False, meanwhile=lambda position: None):
    """The mask of each token of a seeded walk, then the error if there is one."""
    rng, guesses, seen = random.Random(seed), random.Random(-1), []
    with closing(state):
        for position in range(length):
            meanwhile(position)
            try:
                mask, *_ = await state.masks(guesses.choices(range(VOCAB_SIZE), k=3 * drafting))
            except GenerationError as error:
                return [*seen, str(error)]
            seen.append(hash(mask))
            state.advance(int(rng.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0])))
    return seen


async def alone(compiler, grammar, seed, length):
    [state] = await compiler.compile(grammar)
    return await follow(state, seed, length)


@pytest.fixture(scope="module")
def expected(tokenizer):
    """With so much memory that no matcher is ever dropped."""
    with closing(GrammarCompiler(tokenizer, VOCAB_SIZE, 4 << 30)) as compiler:

        async def walks():
            return {
                (grammar, seed): await alone(compiler, grammar, seed, 100) for grammar in GRAMMARS for seed in (0, 1)
            }

        return asyncio.run(walks())


def test_masks_are_the_same_when_matchers_take_turns(tokenizer, expected, monkeypatch):
    async def scenario():
        states = [state for grammar in GRAMMARS for state in await compiler.compile(grammar, count=2)]
        return await asyncio.gather(*(follow(state, index % 2, 100, True) for index, state in enumerate(states)))

    replayed, tokens = [], lane._Host.tokens
    monkeypatch.setattr(lane._Host, "tokens", lambda *call: replayed.append(len(tokens(*call))) or tokens(*call))
    with closing(GrammarCompiler(tokenizer, VOCAB_SIZE, 32 << 20)) as compiler:
        assert asyncio.run(scenario()) == list(expected.values())
    assert sum(map(bool, replayed)) >= 3, "no matcher was dropped and built again"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sequence_outlives_its_helper(tokenizer, expected, monkeypatch, caplog, number):
    def disturb(position):
        if position == 50:
            for helper in set(psutil.Process().children()) - others:
                helper.send_signal(number)

    async def scenario():
        [state] = await compiler.compile(GRAMMARS[2])
        return await follow(state, 0, 100, meanwhile=disturb)

    monkeypatch.setattr("lockstep.router.text.sandbox.HELPER_STALL_SECONDS", 1)
    others = set(psutil.Process().children())
    with closing(GrammarCompiler(tokenizer, VOCAB_SIZE)) as compiler:
        assert asyncio.run(scenario()) == expected[GRAMMARS[2], 0]
    assert "The grammar helper" in caplog.text


def test_a_grammar_that_outgrows_its_memory_fails_alone_and_at_the_same_token(tokenizer, expected):
    async def scenario():
        lone = await alone(compiler, hard, 0, 100)
        [failing], [neighbour] = await compiler.compile(hard), await compiler.compile(GRAMMARS[1])
        return lone, *await asyncio.gather(follow(failing, 0, 100, drafting=True), follow(neighbour, 0, 100))

    hard = Grammar("regex", "[0-9]{12}X([a-z ]*[a-m][a-z ]{40}){50}")
    with closing(GrammarCompiler(tokenizer, VOCAB_SIZE, 16 << 20)) as compiler:
        lone, crowded, neighbour = asyncio.run(scenario())
    assert len(lone) > 12
    assert "6 MiB of memory" in lone[-1]
    assert crowded == lone
    assert neighbour == expected[GRAMMARS[1], 0]
