"""JSON made in parts, against JSON made at once."""

import itertools

import numpy as np
import orjson
from hypothesis import given
from hypothesis import strategies as st

from lockstep.router.http import sse
from lockstep.router.http.encoding import PIECE_BYTES, json_parts, pieces

TEXT = st.text(st.sampled_from('a\0"\\[],\n\u2028é'), max_size=4)
VALUES = st.recursive(
    st.none() | st.floats() | st.integers(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(TEXT, inner, max_size=3),
)


def lazy(value):
    if isinstance(value, dict):
        return {key: lazy(each) for key, each in value.items()}
    return map(lazy, value) if isinstance(value, list) else value


@given(VALUES)
def test_the_bytes_are_the_same(value):
    assert b"".join(pieces(json_parts(lazy(value)))) == orjson.dumps(value)
    assert b"".join(sse.frame_parts(lazy(value))) == sse.frame(lazy(value)) == sse.frame(value)


def test_an_endless_array_is_read_only_as_far_as_it_is_sent():
    body = pieces(json_parts({"choices": ({"tokens": itertools.count()} for _ in itertools.count())}))
    assert all(PIECE_BYTES <= len(piece) < 2 * PIECE_BYTES for piece in itertools.islice(body, 20))


def test_float32_comes_back_with_its_bits():
    floats = np.random.default_rng(0).integers(0, 2**32, (300, 384), np.uint32).view(np.float32)
    floats[~np.isfinite(floats)] = -0.0
    for payload in (iter(floats), map(iter, floats)):  # as rows, and one at a time
        assert np.array(orjson.loads(b"".join(json_parts(payload))), np.float32).tobytes() == floats.tobytes()
