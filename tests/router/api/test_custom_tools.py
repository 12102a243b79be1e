"""The two translations behind a custom tool: its grammar to a regex, and its arguments to a text."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.router.api.responses.custom import InputReader
from lockstep.router.api.responses.lark_pattern import lark_pattern


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_any_input_comes_out_of_its_arguments_in_pieces_of_any_size(text, ascii_only, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ascii_only), InputReader()
    assert "".join(reader.read(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


@pytest.mark.parametrize(
    ("grammar", "fitting", "other"),
    [
        ('start: "a" b+ // why\nb: "*." -> star\n  | "c"i', "a*.C", "a*x"),
        ('?start: ["-"] "0".."9"~2 X{1,2}\nX.2: /x\\/y/', "-12x/yx/y", "123x/y"),
        (
            'start: "let" N "=" INT\n%import common.CNAME -> N\n%import common (INT, WS)\n%ignore WS',
            "let a = 12",
            "let a=1 2",
        ),
        ('start: "a"+\n%ignore " "\n%ignore "_"', " a_ a", "a.a"),
    ],
)
def test_a_grammar_and_its_pattern_take_the_same_texts(grammar, fitting, other):
    assert re.fullmatch(lark_pattern(grammar), fitting) and not re.fullmatch(lark_pattern(grammar), other)


@pytest.mark.parametrize(
    ("grammar", "complaint"),
    [
        ("start: x", "does not define `x`"),
        ('start: "a" & "b"', "cannot read the grammar at '& "),
        ("start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(40)) + 'a40: "x"', "too long"),
    ],
)
def test_a_grammar_that_has_no_pattern_is_refused(grammar, complaint):
    with pytest.raises(ValueError, match=complaint):
        lark_pattern(grammar)
