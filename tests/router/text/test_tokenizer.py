"""Tokenizing and detokenizing, against transformers, on a byte-level and a SentencePiece-style vocabulary."""

import random
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from lockstep.router.text.detokenizer import Detokenizer, decode
from lockstep.router.text.tokenizer import WINDOW_CHARS

quick = settings(
    max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
FRAGMENTS = ["a", "the", " ", "  ", "\n", "\r\n", "\t", "\0", "12345", "'s", "é", "🦜", "龘", "\ufffd", "<|im_end|>"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=5)).map("".join)


def mixed_text(chars, seed=0):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=chars // 2))[:chars]


@quick
@given(text=texts, special=st.booleans())
def test_ids_are_those_of_transformers(tokenizer, oracle, text, special):
    assert tokenizer.encode(text, special) == oracle.encode(text, add_special_tokens=special)


@quick
@given(text=texts)
def test_pieces_have_byte_offsets(tokenizer, oracle, text):
    expected = oracle(text, return_offsets_mapping=True)
    pieces = list(tokenizer.pieces(text, True))
    assert [piece.id for piece in pieces] == expected.input_ids
    assert [piece.text for piece in pieces] == [text[start:stop] for start, stop in expected.offset_mapping]
    assert [(piece.start, piece.stop) for piece in pieces] == [
        (len(text[:start].encode()), len(text[:stop].encode())) for start, stop in expected.offset_mapping
    ]


@pytest.mark.parametrize("last", [2, 5, 1000])
def test_truncating_keeps_the_end_and_the_bos(tokenizer, oracle, last, monkeypatch):
    monkeypatch.setattr(oracle, "truncation_side", "left")
    text = mixed_text(100)
    assert tokenizer.encode(text, True, last=last) == oracle.encode(text, truncation=True, max_length=last)
    assert tokenizer.encode(text, True, last=1) == oracle.encode(text)[-1:]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(mixed_text(3 * WINDOW_CHARS), id="mixed"),
        pytest.param(mixed_text(WINDOW_CHARS + 1, seed=1), id="just over a window"),
        pytest.param("b" + "a" * 70_000, id="one letter"),
        pytest.param("x" + " " * 70_001 + "y", id="spaces"),
        pytest.param("\n" * 70_001, id="line breaks"),
        pytest.param("龘🦜" * 17_000, id="split characters"),
    ],
)
def test_a_long_text_gets_the_tokens_of_one_pass(tokenizer, oracle, text):
    expected = oracle(text, return_offsets_mapping=True)
    assert tokenizer.encode(text, True) == expected.input_ids
    assert tokenizer.encode(text, True, last=50)[1:] == expected.input_ids[-49:]
    assert [piece.text for piece in tokenizer.pieces(text, True)] == [text[a:b] for a, b in expected.offset_mapping]


def test_a_text_over_the_limit_is_not_read_to_its_end(tokenizer):
    assert 100 < len(tokenizer.encode("7" * 2_000_000, True, limit=100)) <= WINDOW_CHARS


def test_a_huge_text_is_tokenized_in_little_memory(real_model):
    # In one pass, this text takes the library about 300 MB.
    script = """
import resource, sys
from lockstep.router.text.loading import load_text
tokenizer = load_text(sys.argv[1]).tokenizer
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20),) * 2)
assert len(tokenizer.encode("a1 " * 400_000, True, last=100)) == 100
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", script, real_model], check=True)


@quick
@given(text=texts.filter(lambda text: "▁" not in text))
@example(text="a🦜b龘c")
def test_streamed_text_is_the_decoded_text(tokenizer, oracle, text):
    ids = tokenizer.encode(text, True)
    pieces = zip(ids, map(Detokenizer(tokenizer).push, ids), strict=True)
    streamed = "".join(piece for token_id, piece in pieces if token_id not in tokenizer.special_ids)
    assert streamed == oracle.decode(ids, skip_special_tokens=True)


@quick
@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 60_000)))
def test_any_ids_give_valid_text_that_peek_foretells(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, after=tokenizer.encode("so", True))
    visible = ""
    for token_id in ids:
        foretold = detokenizer.peek(token_id, detokenizer.carry)
        assert detokenizer.push(token_id) == foretold
        visible += "" if token_id in tokenizer.special_ids else foretold
    whole = b"".join(tokenizer.token_bytes[i] for i in ids if i not in tokenizer.special_ids).decode(errors="replace")
    assert whole in (visible, visible + "\ufffd", visible + "\ufffd" * 2)  # an unfinished character is left out


def test_a_cut_inside_a_character_shows_no_replacement(tokenizer):
    ids = tokenizer.encode("a🦜b龘c", False)
    seen = {decode(tokenizer, ids[:count]) for count in range(len(ids) + 1)}
    assert len(ids) > 5
    assert seen == {"", "a", "a🦜", "a🦜b", "a🦜b龘", "a🦜b龘c"}


def test_output_continues_the_prompt(tokenizer):
    ids = tokenizer.encode("def double(x):\n    return '🦜'", True)
    for cut in range(2, len(ids)):
        rest = "".join(map(Detokenizer(tokenizer, after=ids[:cut]).push, ids[cut:]))
        assert decode(tokenizer, ids[:cut]) + rest == decode(tokenizer, ids)
    assert decode(tokenizer, ids).endswith("def double(x):\n    return '🦜'")


def test_an_id_beyond_the_vocabulary_has_no_text(tokenizer):
    assert decode(tokenizer, [*tokenizer.encode("ab", False), 151_000]) == "ab"
