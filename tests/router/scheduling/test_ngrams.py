import random
from array import array

from lockstep.router.scheduling.ngrams import Matcher


def replay(prompt, output, limit=6):
    """The steps and the draft rows that it takes to produce the output."""
    matcher, tokens, text = Matcher(), array("i", prompt), prompt + output
    steps = rows = 0
    while len(tokens) < len(text):
        draft = matcher.propose(tokens, limit)
        assert len(draft) <= limit
        steps, rows = steps + 1, rows + len(draft)
        for guess in [*draft, None]:
            tokens.extend(text[len(tokens) : len(tokens) + 1])
            if guess != tokens[-1]:
                break
    return steps, rows


def words(count, seed, vocabulary=5000):
    return random.Random(seed).choices(range(vocabulary), k=count)


def test_a_copy_takes_few_steps():
    text = words(700, 0)
    assert replay(text + words(10, 1), text)[0] < 110


def test_a_copy_is_picked_up_again_after_each_edit():
    text = words(600, 0)
    edited = [token if index % 20 else 9999 - index for index, token in enumerate(text)]
    assert replay(text, edited)[0] < 600 / 2.5


def test_a_loop_is_drafted_past_its_own_end():
    assert Matcher().propose(array("i", [7, 8] * 10), 5) == [7, 8, 7, 8, 7]


def test_it_backs_off_where_matches_predict_nothing():
    assert replay(words(500, 0, vocabulary=20), words(1000, 1, vocabulary=20))[1] < 100


def test_it_starts_again_after_backing_off():
    text = words(400, 0)
    noise = words(500, 1, vocabulary=20)
    assert replay(text, noise + text)[0] < 500 + 400 / 4


def test_bytes_that_match_across_tokens_are_no_match():
    assert Matcher().propose(array("i", [0x0100, 0x0200, 0, 9, 1, 2]), 4) == []
