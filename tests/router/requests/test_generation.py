"""From the engine's tokens to a choice's text and its end."""

import math
from unittest import mock

import pytest

from lockstep.proto.sampling import Sampling
from lockstep.router.engine.messages import JobFailure, NewTokens, PromptScores
from lockstep.router.errors import GenerationError
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.stops import StopMatcher


@pytest.mark.parametrize(
    ("output", "fields", "expected"),
    [
        ("red green<|im_end|> blue", {}, ("red green", "eos_token")),
        ("red<|im_end|>", {"max_new_tokens": 2}, ("red", "length")),
        ("red<|im_end|> blue", {"max_new_tokens": 3, "ignore_eos": True}, ("red blue", "length")),
        ("a<|im_start|>b<|im_end|>", {"keep_special_text": True}, ("a<|im_start|>b", "eos_token")),
        ("a🦜", {"max_new_tokens": 2}, ("a", "length")),
        ("in Paris now", {"stop": ("ari",)}, ("in Paris", "stop_sequence")),
        ("in Paris now", {"stop": ("ari",), "keep_stop_text": False}, ("in P", "stop_sequence")),
        ("red green blue pink", {"stop": ("green blue",), "keep_stop_text": False}, ("red ", "stop_sequence")),
        ("red green<|im_end|>", {"stop": ("green black",), "keep_stop_text": False}, ("red green", "eos_token")),
        ("red green", {"stop": ("green b",), "keep_stop_text": False, "max_new_tokens": 2}, ("red green", "length")),
        ("red green", {"stop": ("een",), "keep_stop_text": False, "max_new_tokens": 2}, ("red gr", "length")),
        ("a<|im_start|>user b", {"stop": ("<|im_start|>user",), "keep_stop_text": False}, ("a", "stop_sequence")),
        ("a b c", {"stop": (" b",), "max_new_tokens": 3}, ("a b", "stop_sequence")),
        (
            "a.b.c.d",
            {"stop": (".",), "keep_stop_text": False, "sampling": Sampling(min_tokens=2)},
            ("a.b", "stop_sequence"),
        ),
        ("a<file_sep>b", {"stop": ("<file_sep>",)}, ("a", "stop_sequence")),
        ("ok<|im_end|>", {"grammar": Grammar("regex", "ok"), "ignore_eos": True}, ("ok", "eos_token")),
    ],
)
@pytest.mark.parametrize("per_step", [1, 3])
def test_how_a_generation_ends(rig, output, fields, expected, per_step):
    ticket = rig.start(**fields)
    rig.feed(ticket, output, per_step=per_step)
    tokens = ticket.generations[0].read()
    assert ("".join(token.released for token in tokens), tokens[-1].finish_reason) == expected
    assert rig.text(ticket) == expected[0]
    assert not rig.fleet.jobs


def test_choices_share_the_prompts_scores_and_wait_for_them(rig):
    ticket = rig.start("one two", prompt_logprobs=True, sampling=Sampling(top_n=2), choices=2)
    scoring, other = ticket.generations
    assert (scoring.job.prompt_logprobs, other.job.prompt_logprobs) == (True, False)
    row = (scoring.job.prompt[1], -2.0, [(rig.tokenizer.token_to_id("Ġday"), -0.5), (-1, 0.0)])
    rig.send(NewTokens(other.job, [row], None))
    assert other.read() == []
    rig.send(PromptScores(scoring.job, [row]))
    assert len(other.read()) == 1
    first, second = other.prompt_tokens(with_top=True)
    assert [(token.text, token.logprob) for token in (first, second, *second.top)] == [
        ("one", None),
        (" two", -2.0),
        (" day", -0.5),
    ]


def test_each_token_is_detokenized_and_matched_once_however_it_is_read(rig):
    ticket = rig.start(stop=("never",), keep_stop_text=False, max_new_tokens=5)
    with (
        mock.patch.object(Detokenizer, "push", autospec=True, side_effect=Detokenizer.push) as decoded,
        mock.patch.object(StopMatcher, "push", autospec=True, side_effect=StopMatcher.push) as matched,
    ):
        rig.feed(ticket, "12345")
        [generation] = ticket.generations
        assert generation.read() == list(generation.tokens()) and generation.text() == "12345"
    assert decoded.call_count == matched.call_count == 5


def test_a_bug_in_one_requests_output_fails_it_alone(rig):
    broken, sound = rig.start(), rig.start(max_new_tokens=1)
    rig.send(NewTokens(broken.generations[0].job, [("no id", -1.0, ())], None))
    rig.feed(sound, "7")
    assert rig.text(sound) == "7"
    with pytest.raises(GenerationError, match="TypeError"):
        rig.text(broken)


@pytest.mark.parametrize("scored", [False, True])
def test_logits_that_are_not_finite_fail_their_request_alone(rig, scored):
    broken, sound = rig.start("one two", prompt_logprobs=scored), rig.start(max_new_tokens=1)
    job, rows = broken.generations[0].job, [(7, math.nan, ())]
    rig.send(PromptScores(job, rows) if scored else NewTokens(job, rows, None))
    rig.feed(sound, "7")
    assert rig.text(sound) == "7" and not rig.fleet.jobs
    with pytest.raises(GenerationError, match="logits are not finite"):
        rig.text(broken)


def test_a_stream_gets_what_piled_up_and_then_the_failure(rig):
    async def read(ticket, texts):
        async for ready in ticket.stream():
            for index, tokens in ready:
                texts[index] += "".join(token.released for token in tokens)

    ticket, texts = rig.start(choices=2), ["", ""]
    rig.feed(ticket, "7" * 200)
    rig.feed(ticket, "123", choice=1)
    rig.send(JobFailure(ticket.generations[1].job, GenerationError("lost")))
    with pytest.raises(GenerationError, match="lost"):
        rig.run(read(ticket, texts))
    assert (texts, rig.fleet.jobs) == (["7" * 200, "123"], {})
