from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lockstep.router.text.stops import StopMatcher

# Few letters, so that stops overlap themselves and each other.
letters = st.sampled_from(["a", "b", "\0", "\ud83d", "🦜"])


def words(least):
    return st.lists(letters, min_size=least, max_size=4).map("".join)


@settings(max_examples=500, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(stops=st.lists(words(1), min_size=1, max_size=4), pieces=st.lists(st.tuples(words(0), st.booleans())))
def test_it_releases_exactly_what_can_no_longer_be_a_stop(stops, pieces):
    matcher = StopMatcher(stops)
    text, hidden, released = "", [], ""

    def visible(end):
        return "".join(letter for letter, hide in zip(text[:end], hidden, strict=False) if not hide)

    for piece, hide in pieces:
        text += piece
        hidden += [hide] * len(piece)
        released += matcher.push(piece, hide)
        matches = [text.index(stop) for stop in stops if stop in text]
        assert matcher.matched == bool(matches)
        if matches:
            assert released + matcher.flush() == visible(min(matches))
            return
        undecided = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops))
        assert released == visible(undecided)
    assert released + matcher.flush() == visible(len(text))


def test_held_text_is_released_once_the_stop_is_ruled_out():
    matcher = StopMatcher(["green black"])
    assert [matcher.push(piece) for piece in ("red", " green", " blue", " pink")] == ["red", " ", "green blue", " pink"]


def test_a_stop_may_end_inside_a_token():
    matcher = StopMatcher(["ari"])
    assert (matcher.push(" Paris"), matcher.matched) == (" P", True)
