"""Grammars through a real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server

LISTS = {f"list{n}": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3} for n in range(14)}
SCHEMA = {"type": "json", "value": {"type": "object", "properties": LISTS, "additionalProperties": False}}
REPEATS = {"type": "regex", "value": "( one two three four){12}[ab]{5}"}  # so that drafts are found
FORCED = {"type": "regex", "value": "Every good boy deserves fudge, said [ab] with a rather weary smile at noon today"}


def tokens(answer):
    return [(token["id"], token["logprob"]) for token in answer["details"]["tokens"]]


def test_grammars_good_and_bad_leave_a_neighbour_alone(tiny):
    def ask(grammar, count=1500):
        parameters = {"grammar": grammar, "do_sample": True, "seed": 1, "max_new_tokens": count}
        return tiny.post("/generate", {"inputs": "Lists:", "parameters": parameters})

    alone = tiny.generate("Neighbour", max_new_tokens=100)
    bad = [{"type": "json", "value": {"type": "colour"}}, {"type": "regex", "value": "(ab"}]
    # This one compiles, and then outgrows llguidance's usual budget for a step.
    hard = {"type": "regex", "value": "([a-z ]*[a-m][a-z ]{40}){50}"}
    with ThreadPoolExecutor() as pool:
        replies, slow = pool.map(ask, [SCHEMA, *bad]), pool.submit(ask, hard, 12)
        assert tokens(tiny.generate("Neighbour", max_new_tokens=100)) == tokens(alone)
        lists, *others = replies
    assert set(json.loads(lists.json()["generated_text"])) <= set(LISTS)
    assert [reply.status_code for reply in others] == [422, 422]
    assert all("grammar" in reply.json()["error"] for reply in others)
    assert re.fullmatch("[a-z ]+", slow.result().json()["generated_text"])


def test_speculation_changes_nothing_under_a_grammar(tiny, tiny_model):
    with Server(tiny_model, "--speculate", 0, "--threads", 1) as plain:
        for grammar in (REPEATS, SCHEMA):
            for sampling in ({}, {"do_sample": True, "seed": 3}):
                parameters = {"grammar": grammar, "max_new_tokens": 120, **sampling}
                assert tokens(tiny.generate("Go:", **parameters)) == tokens(plain.generate("Go:", **parameters))
        assert tiny.metric("lockstep_accepted_draft_tokens_total") > 0

        before = tiny.metric("lockstep_draft_source_tokens_total", source="grammar")
        parameters = {"grammar": FORCED, "max_new_tokens": 60, "do_sample": True, "seed": 4}
        answer = tokens(tiny.generate("Go:", **parameters))
        assert answer == tokens(plain.generate("Go:", **parameters))
        assert tiny.metric("lockstep_draft_source_tokens_total", source="grammar") - before > len(answer) / 2
