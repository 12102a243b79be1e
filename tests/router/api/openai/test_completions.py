"""POST /v1/completions, through OpenAI's client."""

import json
from itertools import accumulate

import openai
import pytest

PROMPT = "Once upon a time"
EOS = 2

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of this whole route


@pytest.fixture
def complete(client):
    def complete(prompt=PROMPT, extra=None, **options):
        options = {"max_tokens": 8, "temperature": 0, **options}
        extra = {"ignore_eos": True, "return_token_ids": True, **(extra or {})}
        return client.completions.create(model="any", prompt=prompt, extra_body=extra, **options)

    return complete


def forced(pattern):
    return {"response_format": {"type": "regex", "value": pattern}}


def prompt_ids(server, text):
    return [token["id"] for token in server.post("/tokenize", {"inputs": text}).json()]


def test_the_reply_has_openais_shape(tiny, client, complete):
    reply = complete()
    openai.types.Completion.model_validate(reply.to_dict())
    [model] = client.models.list()
    assert (reply.object, reply.model) == ("text_completion", model.id)
    assert reply.id != complete().id
    assert reply.choices[0].finish_reason == "length"
    assert reply.choices[0].text == tiny.generate(PROMPT, max_new_tokens=8)["generated_text"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 8, 12)


def test_a_stream_has_a_chunk_for_each_token_and_joins_to_the_whole(complete):
    options = {"temperature": 0.8, "seed": 3, "logprobs": 2, "echo": True}
    whole = complete(**options)
    *chunks, last = complete(**options, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.finish_reason for choice in choices] == [None] * 7 + ["length"]
    assert "".join(choice.text for choice in choices) == whole.choices[0].text
    for key, values in whole.choices[0].logprobs.to_dict().items():
        assert [value for choice in choices for value in getattr(choice.logprobs, key)] == values
    assert (last.choices, last.usage) == ([], whole.usage)
    assert all(chunk.usage is None for chunk in chunks)


def test_a_stream_ends_with_usage_and_done_as_tgis_does(tiny):
    response = tiny.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 2, "temperature": 0, "stream": True})
    first, last, done = (event.removeprefix("data: ") for event in response.text.strip().split("\n\n"))
    assert json.loads(first)["usage"] is None
    assert json.loads(last)["usage"]["completion_tokens"] == 2
    assert done == "[DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_ordered_by_prompt_and_seeded_in_turn(complete, stream):
    prompts = [PROMPT, "Dear sir"]
    seeds = [choice.seed for choice in complete(n=2, temperature=1, seed=7).choices]
    alone = [complete(prompt, temperature=1, seed=seed).choices[0].text for prompt in prompts for seed in seeds]
    assert len(set(alone)) == 4
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = complete(prompts, n=2, temperature=1, seed=7, **options)
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    assert ["".join(choice.text for choice in choices if choice.index == index) for index in range(4)] == alone
    assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (4 + 2, 4 * 8)


def test_best_of_keeps_the_likeliest(complete):
    both = complete(n=2, temperature=1, seed=1, logprobs=0).choices
    best = complete(best_of=2, temperature=1, seed=1)
    assert [choice.text for choice in best.choices] == [max(both, key=lambda c: sum(c.logprobs.token_logprobs)).text]
    assert best.usage.completion_tokens == 16


def test_token_ids_are_a_prompt_like_their_text(tiny, complete):
    ids, text = prompt_ids(tiny, PROMPT), complete(echo=True).choices[0].text
    assert text.startswith(PROMPT)
    assert [choice.text for choice in complete(ids, echo=True).choices] == [text]
    assert [choice.text for choice in complete([ids, ids], echo=True).choices] == [text, text]


def test_scoring_a_text_gives_the_logprobs_that_sampling_it_gave(tiny, complete):
    """Which also shows that they are taken before temperature, top-p and penalties."""
    made = complete(temperature=0.5, top_p=0.9, frequency_penalty=1, seed=2, logprobs=2).choices[0]
    reply = complete(prompt_ids(tiny, PROMPT) + made.token_ids, max_tokens=0, echo=True, logprobs=2)
    scores = reply.choices[0].logprobs
    assert reply.choices[0].text == PROMPT + made.text
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[4:] == made.logprobs.token_logprobs
    assert scores.top_logprobs[4:] == made.logprobs.top_logprobs
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (12, 0)


@pytest.mark.parametrize("prompt", [PROMPT, [7]])
def test_a_scored_prompt_streams_as_one_chunk_for_each_choice(complete, prompt):
    options = {"max_tokens": 0, "echo": True, "logprobs": 1, "temperature": 1, "seed": 3, "n": 2}
    chunks = list(complete(prompt, **options, stream=True))
    assert [chunk.choices[0] for chunk in chunks] == complete(prompt, **options).choices
    assert [(chunk.choices[0].finish_reason, chunk.usage.completion_tokens) for chunk in chunks] == [("length", 0)] * 2
    assert len(complete(prompt, **options | {"n": 1}, best_of=2).choices) == 1


def test_logprobs_name_each_token_and_its_place(complete):
    choice = complete("Say:", echo=True, logprobs=1, max_tokens=30, extra=forced(" one two")).choices[0]
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason) == ("Say: one two", "stop")
    assert "".join(scores.tokens) == "Say: one two<|im_end|>"
    assert scores.text_offset == list(accumulate(map(len, scores.tokens[:-1]), initial=0))
    for token, logprob, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))[1:]:
        assert top[token] == logprob
        assert len(top) <= 2


def test_parts_of_a_character_keep_distinct_names(complete):
    tokens = complete("🦜", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens
    assert "".join(token.removeprefix("bytes:") for token in tokens) == r"\xf0\x9f\xa6\x9c"


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_of_text_is_hidden_and_called_stop(complete, stream):
    reply = complete(logit_bias={EOS: 100}, extra={"ignore_eos": False}, stream=stream)
    [choice] = next(reply).choices if stream else reply.choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == ("", [EOS], "stop")
    assert complete(logit_bias={EOS: 100}).choices[0].token_ids == [EOS] * 8


def test_a_bias_can_ban_the_best_token(complete):
    best = complete(max_tokens=1, logprobs=2).choices[0]
    banned = complete(max_tokens=1, logprobs=0, logit_bias={best.token_ids[0]: -100}).choices[0]
    assert banned.logprobs.tokens == list(best.logprobs.top_logprobs[0])[1:]


def test_penalties_are_openais(complete):
    def favourites(**penalty):
        return complete(max_tokens=40, logit_bias={500: 100, 600: 100}, **penalty).choices[0].token_ids

    plain = favourites()
    assert favourites(presence_penalty=0, frequency_penalty=0) == plain
    assert abs(favourites(frequency_penalty=2).count(500) - 20) <= 5
    assert len(set(favourites(frequency_penalty=-2)[-20:])) == 1


@pytest.mark.parametrize("options", [{"top_p": 0.5}, {"top_p": 1}, {"temperature": 1, "top_p": 0}, {"stop": []}])
def test_these_are_all_greedy(complete, options):
    assert complete(**options).choices[0].text == complete().choices[0].text


def test_sampling_is_the_default_and_a_seed_may_be_negative(tiny):
    def text(seed):
        return tiny.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 8, "seed": seed}).json()["choices"][0][
            "text"
        ]

    assert text(-1) == text(2**64 - 1) != text(1)


def test_usage_counts_cached_tokens(complete):
    prompt = list(range(7000, 7040))
    cached = [complete(prompt, max_tokens=2).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert cached == [0, 32]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"prompt": "word " * 3000}, "2048"),
        ({"prompt": ""}, "`prompt` cannot be empty"),
        ({"prompt": []}, "`prompt` cannot be empty"),
        ({"prompt": ["a", 1]}, "`prompt"),
        ({"prompt": [49152]}, "token id 49152"),
        ({"prompt": ["a"] * 5}, "--max-client-batch-size"),
        ({"suffix": "x"}, "Suffix is not supported"),
        ({"logprobs": 6}, "`logprobs` must be <= 5"),
        ({"n": 0}, "`n`"),
        ({"n": 2, "best_of": 1}, "`best_of`"),
        ({"top_k": 0.5}, "`top_k`"),
        ({"temperature": -1}, "`temperature`"),
        ({"logit_bias": {"word": 1}}, "`logit_bias"),
        ({"logit_bias": {"999999": 1}}, "token id 999999"),
        ({"logit_bias": [0.5]}, "`logit_bias` must be an object"),
        ({"guided_regex": "(a"}, "grammar is not valid"),
        (forced("(ab"), "grammar is not valid"),
    ],
)
def test_a_bad_request_is_refused_before_any_event(tiny, fields, complaint, stream):
    response = tiny.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 1, "stream": stream, **fields})
    assert response.status_code == 422
    assert complaint in response.json()["error"]
