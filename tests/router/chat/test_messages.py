"""How neighbours of one role become one message."""

from lockstep.router.chat.messages import Call, Message, join_roles, plain, said

CALL = Call("c", "f", {})
TURN = [
    Message("assistant", plain("a"), thought="first"),
    Message("assistant", thought="second", calls=(CALL,)),
    said("assistant", "b"),
]


def shown(messages):
    return [(each.text, each.thought, each.calls) for each in messages]


def test_the_pieces_of_a_turn_add_up():
    assert shown(join_roles(TURN, pieces=True)) == [("a\n\nb", "first\n\nsecond", (CALL,))]


def test_a_whole_message_with_calls_ends_its_turn():
    assert shown(join_roles(TURN)) == [("a", "second", (CALL,)), ("b", None, ())]


def test_results_stay_apart():
    results = [Message("tool", plain(text), call_id=text) for text in "ab"]
    assert list(join_roles(results)) == list(join_roles(results, pieces=True)) == results
