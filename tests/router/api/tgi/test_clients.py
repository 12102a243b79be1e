"""The clients that TGI's users have."""

import asyncio

import huggingface_hub
import pytest
import text_generation
from huggingface_hub import errors

from tests.support.server import TIMEOUT_S

PROMPT = "The capital of France is"
SAMPLING = {"max_new_tokens": 6, "temperature": 0.7, "top_k": 20, "seed": 5}


@pytest.fixture(scope="module")
def expected(tiny):
    return tiny.generate(PROMPT, **SAMPLING)


@pytest.fixture
def hub(tiny):
    # The client sends its user's token unasked, which a server without a key must ignore.
    return huggingface_hub.InferenceClient(tiny.url, token="hf_unasked", timeout=TIMEOUT_S)


@pytest.fixture
def legacy(tiny):
    return text_generation.Client(tiny.url, timeout=TIMEOUT_S)


def test_hub_generates(hub, expected):
    assert hub.text_generation(PROMPT, **SAMPLING) == PROMPT + expected["generated_text"]
    answer = hub.text_generation(PROMPT, details=True, return_full_text=False, **SAMPLING)
    assert answer.generated_text == expected["generated_text"]
    assert [token.logprob for token in answer.details.tokens] == [t["logprob"] for t in expected["details"]["tokens"]]


def test_hub_streams(hub, expected):
    assert "".join(hub.text_generation(PROMPT, stream=True, **SAMPLING)) == expected["generated_text"]
    *_, last = hub.text_generation(PROMPT, stream=True, details=True, **SAMPLING)
    assert (last.details.finish_reason, last.details.seed, last.details.input_length) == ("length", 5, 5)


def test_hub_streams_characters_that_python_takes_for_line_ends(hub):
    text = "a\u2028b\x85c\u2029d"
    frames = hub.text_generation(PROMPT, stream=True, details=True, grammar={"type": "regex", "value": text})
    assert "".join(frame.token.text for frame in frames if not frame.token.special) == text


@pytest.mark.parametrize("stream", [False, True])
def test_hub_raises_its_typed_error(hub, stream):
    with pytest.raises(errors.ValidationError, match="temperature"):
        list(hub.text_generation(PROMPT, temperature=-1, stream=stream))


def test_hub_reads_info_and_health(tiny):
    hub = huggingface_hub.InferenceClient(tiny.url, provider="hf-inference", token="hf_unasked", timeout=TIMEOUT_S)
    assert hub.get_endpoint_info()["max_total_tokens"] == 2048
    assert hub.health_check()


def test_legacy_generates(legacy, expected):
    answer = legacy.generate(PROMPT, decoder_input_details=True, top_n_tokens=2, **SAMPLING)
    assert answer.generated_text == expected["generated_text"]
    assert (len(answer.details.prefill), len(answer.details.top_tokens)) == (5, 6)
    assert len(legacy.generate(PROMPT, do_sample=True, best_of=2).details.best_of_sequences) == 1


def test_legacy_streams(tiny, legacy, expected):
    async def last_frame():
        client = text_generation.AsyncClient(tiny.url, timeout=TIMEOUT_S)
        return [frame async for frame in client.generate_stream(PROMPT, **SAMPLING)][-1]

    *_, last = legacy.generate_stream(PROMPT, **SAMPLING)
    assert last.generated_text == expected["generated_text"]
    assert asyncio.run(last_frame()) == last


def test_legacy_raises_its_typed_error(legacy):
    with pytest.raises(text_generation.errors.ValidationError, match="must be <= 2048"):
        legacy.generate("a " * 2000, max_new_tokens=100)
    with pytest.raises(text_generation.errors.ValidationError, match="must be <= 2048"):
        list(legacy.generate_stream("a " * 2000, max_new_tokens=100))
