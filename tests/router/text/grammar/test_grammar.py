"""Whatever is sampled under a grammar's masks fits the grammar; a grammar that cannot be had is refused."""

import asyncio
import json
import random
import re
from contextlib import closing
from types import SimpleNamespace

import jsonschema_rs
import numpy as np
import pytest

from lockstep.router.errors import GenerationError, InvalidRequest
from lockstep.router.limits import MAX_JSON_WHITESPACE
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.grammar.compiler import GrammarCompiler
from lockstep.router.text.loading import load_text

VOCAB_SIZE = 49_200  # beyond both tokenizers' own, as padded embeddings are
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


class Grammars:
    """A compiler and its states, without `await`."""

    def __init__(self, tokenizer, vocab_size=VOCAB_SIZE, **options):
        self.compiler = GrammarCompiler(tokenizer, vocab_size, **options)
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def __call__(self, kind, source):
        grammar = Grammar(kind, source if isinstance(source, str) else json.dumps(source))
        [state] = self.run(self.compiler.compile(grammar))

        async def masks(drafts):
            return await state.masks(drafts)

        return SimpleNamespace(advance=state.advance, masks=lambda drafts: self.run(masks(drafts)))

    def close(self):
        self.compiler.close()
        self._runner.close()


@pytest.fixture(scope="module")
def start(tokenizer):
    with closing(Grammars(tokenizer)) as grammars:
        yield grammars


def allowed(mask):
    assert len(mask) == (VOCAB_SIZE + 31) // 32 * 4
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def walk(tokenizer, state, choose):
    """The ids up to the EOS, and their text."""
    ids = []
    while (token_id := choose(allowed(state.masks([])[0]))) not in tokenizer.eos_ids:
        state.advance(token_id)
        ids.append(token_id)
        assert len(ids) < 2000, "the output never ends"
    return ids, b"".join(tokenizer.token_bytes[token_id] for token_id in ids).decode()


@pytest.mark.parametrize("seed", range(3))
def test_random_output_fits(tokenizer, start, seed):
    choose = random.Random(seed).choice
    pattern = r" (red|green) 🦜[0-9]{2,4}"
    assert re.fullmatch(pattern, walk(tokenizer, start("regex", pattern), choose)[1])
    jsonschema_rs.validate(SCHEMA, json.loads(walk(tokenizer, start("json_schema", SCHEMA), choose)[1]))
    for literal in ("a<|im_end|>b", "\n\n  x", "▁"):
        assert walk(tokenizer, start("regex", literal.replace("|", r"\|")), choose)[1] == literal
    lark = 'start: <[1]> ("yes" | "no")'
    assert walk(tokenizer, start("lark", lark), choose)[1] in ("<|im_start|>yes", "<|im_start|>no")


def test_properties_imply_an_object(tokenizer, start):
    def holding(name, schema):
        return {"properties": {name: schema}, "required": [name], "additionalProperties": False}

    schema = holding("properties", holding("b", {"const": {"properties": 1}}))
    text = walk(tokenizer, start("json_schema", schema), random.Random(0).choice)[1]
    assert json.loads(text) == {"properties": {"b": {"properties": 1}}}


def test_a_model_that_loves_whitespace_still_ends(tokenizer, start):
    def choose(ids):
        return next((token_id for token_id in ids if tokenizer.token_bytes[token_id] == b"\n"), ids[0])

    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    text = walk(tokenizer, start("json_schema", schema), choose)[1]
    assert json.loads(text) == [None, None]
    assert max(map(len, re.findall(r"\s+", text))) == MAX_JSON_WHITESPACE


def test_masks_for_drafts_are_those_of_stepping_and_leave_no_trace(tokenizer, start):
    ids, _ = walk(tokenizer, start("json_schema", SCHEMA), random.Random(0).choice)
    stepping, drafting = start("json_schema", SCHEMA), start("json_schema", SCHEMA)
    expected = stepping.masks([])
    for token_id in ids:
        stepping.advance(token_id)
        expected += stepping.masks([])
    eos = min(tokenizer.eos_ids)
    assert allowed(expected[-1]) == [eos]
    for at, token_id in enumerate(ids):
        assert drafting.masks([*ids[at:], eos, eos]) == expected[at:]
        assert drafting.masks([token_id, VOCAB_SIZE - 1, token_id]) == expected[at : at + 2]
        drafting.advance(token_id)


def test_a_forbidden_token_fails_the_generation(tokenizer, start):
    state = start("regex", "a")
    state.advance(tokenizer.token_to_id("b"))
    with pytest.raises(GenerationError, match="grammar"):
        state.masks([])


@pytest.mark.parametrize("lists", [14, 140])
def test_many_optional_lists(tokenizer, start, lists):
    properties = {f"list{n}": {"type": "array", "items": {"type": "null"}, "maxItems": 2} for n in range(lists)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    jsonschema_rs.validate(
        schema, json.loads(walk(tokenizer, start("json_schema", schema), random.Random(1).choice)[1])
    )


def exploding_schema(depth=12):
    def choice(level):
        return {"anyOf": [{"type": "object", "properties": {f"k{level}_{n}": {"const": n}}} for n in range(6)]}

    return {"allOf": [choice(level) for level in range(depth)]}


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "(ab", "unclosed group"),
        ("regex", "\ud83d", "surrogate"),
        ("json_schema", {"type": "colour"}, "colour"),
        ("json_schema", "{", "Expecting"),
        ("json_schema", "[]", "must be an object"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json_schema", {"$ref": "other.json"}, "other.json"),
        ("lark", "start: <no_such_token>", "no_such_token"),
        pytest.param("json_schema", exploding_schema(), "", id="exponential"),
        pytest.param("json_schema", '{"items":' * 20_000 + "{}" + "}" * 20_000, "", id="deep schema"),
        pytest.param("regex", "(" * 50_000 + ")" * 50_000, "", id="deep regex"),
        pytest.param("lark", "start: " + "(" * 50_000 + '"a"' + ")" * 50_000, "", id="deep lark"),
    ],
)
def test_a_bad_grammar_is_refused_alone(start, kind, source, message):
    with pytest.raises(InvalidRequest, match=f"(?s)grammar is not valid: .*{message}"):
        start(kind, source)
    assert allowed(start("regex", f"fine{len(source)}").masks([])[0])


def test_forced_text_is_spelled_as_the_tokenizer_spells_it(tokenizer, start):
    ids, _ = walk(tokenizer, start("regex", " the cat"), random.Random(0).choice)
    assert ids == tokenizer.encode("a the cat", False)[1:]


def doubling_schema(depth=20):
    levels = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}, "minItems": 2} for n in range(depth)}
    compact = {"whitespace_flexible": False}
    return {"$ref": "#/$defs/d0", "$defs": levels | {f"d{depth}": {"const": "a" * 100}}, "x-guidance": compact}


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("regex", "[bc]((a{1000}){1000}){1000}"),
        ("regex", "(?x)[bc]a{1 0 0 0 0 0 0}"),
        ("json_schema", doubling_schema()),
    ],
)
def test_an_endless_forced_text_is_not_written_out(tokenizer, start, kind, source):
    state = start(kind, source)
    for _ in range(40):
        choices = allowed(state.masks([])[0])
        state.advance(min(choices, key=lambda token_id: len(tokenizer.token_bytes[token_id])))
    assert len(choices) > 1  # every spelling is allowed, so nothing looked ahead


@pytest.mark.parametrize("vocab_size", [1024, 1999])
def test_masks_fit_a_model_that_has_fewer_ids_than_its_tokenizer(tokenizer, vocab_size):
    with closing(Grammars(tokenizer, vocab_size)) as start:
        [mask] = start("regex", " zebras").masks([])
    assert len(mask) == (vocab_size + 31) // 32 * 4
    assert 0 < int.from_bytes(mask, "little") < 1 << vocab_size


def test_every_eos_may_end_a_grammar(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    with closing(Grammars(load_text(copy).tokenizer, VOCAB_SIZE)) as start:
        assert allowed(start("regex", "a{0}").masks([])[0]) == [0, 2]


def test_compiling_has_a_time_limit(copy, monkeypatch):
    monkeypatch.setattr("lockstep.router.text.grammar.lane.GRAMMAR_SECONDS", 0.1)
    slow = {"type": "object", "properties": {f"k{n}": {"type": "string"} for n in range(10_000)}}  # takes seconds
    with closing(Grammars(load_text(copy).tokenizer, VOCAB_SIZE)) as start:
        with pytest.raises(InvalidRequest, match=r"more than the limit of 0\.1 s"):
            start("json_schema", json.dumps(slow))
        assert allowed(start("regex", "a").masks([])[0])
