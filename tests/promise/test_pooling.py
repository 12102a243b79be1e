"""An input's vector or score has the same bits whatever else is computed, and wherever."""

import json
import os
import random
import signal
import socket
import string
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import urlsplit

import pytest
import torch
import transformers

from lockstep.router.limits import MAX_POOL_INPUTS
from tests.promise.answers import STEPS, random_ids, stopped, wait_for_metric
from tests.support.checkpoints import edit_config
from tests.support.families import write_family
from tests.support.server import Server, wait_until

LENGTH = 256
POOLED = "lockstep_pooled_inputs_total"
MEMORY_LIMIT_MIB = 720  # a little more than the plan needs
SMALL_STEPS = ("--max-batch-prefill-tokens", LENGTH)


def write_bert(folder, architecture, **config):
    torch.manual_seed(0)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"vocab_size": len(pieces), "max_position_embeddings": LENGTH, "initializer_range": 0.1}
    architecture(transformers.BertConfig(**sizes, **config)).save_pretrained(folder)
    return folder


def text(tokens, seed):
    return " ".join(random.Random(seed).choices(string.ascii_lowercase, k=tokens))


TEXTS = [text(tokens, tokens) for tokens in (0, 1, 2, 5, 13, 14, 15, 30, 31, 47, 62, 63, 100, 129, 200, LENGTH - 2)]


def post(server, path, body, **options):
    response = server.post(path, body, **options)
    assert response.status_code == 200, response.text
    return response


def embed(server, inputs, **fields):
    """Each vector's bytes, in base64."""
    reply = post(server, "/v1/embeddings", {"input": inputs, "encoding_format": "base64", **fields}).json()
    return [each["embedding"] for each in reply["data"]]


def rerank(server, texts):
    ranks = post(server, "/rerank", {"query": text(9, 9), "texts": texts, "truncate": True}).json()
    return [each["score"] for each in sorted(ranks, key=lambda each: each["index"])]


def alone(server, inputs, ask=embed):
    answers = [answer for each in inputs for answer in ask(server, [each])]
    assert len(set(answers)) == len(inputs)
    return answers


def check_batches(server, inputs, expected, ask=embed):
    """Batches of every size and order, from several clients at once."""
    draw = random.Random(0)
    orders = [draw.choices(range(len(inputs)), k=draw.choice([1, 2, 7, 40])) for _ in range(24)]
    assert ask(server, inputs) == expected
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda order: ask(server, [inputs[index] for index in order]), orders))
    assert answers == [[expected[index] for index in order] for order in orders]


def wait_for_sequences(server, least):
    wait_until(lambda: sum(map(server.metric, ("tgi_queue_size", "tgi_batch_current_size"))) >= least)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"), transformers.BertModel)


@pytest.fixture(scope="module")
def single(bert):
    limits = ("--max-concurrent-requests", 8, "--memory-limit", f"{MEMORY_LIMIT_MIB}MiB")
    with Server(bert, "--threads", 1, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def expected(single):
    return alone(single, TEXTS)


@pytest.fixture(scope="module")
def pair(bert):
    with Server(bert, "--threads", 2, "--num-replicas", 2, *SMALL_STEPS) as server:
        yield server


def test_in_any_batch_and_order_under_load(single, expected):
    steps = single.metric(STEPS)
    assert embed(single, TEXTS[:8]) == expected[:8]
    assert single.metric(STEPS) == steps + 1
    check_batches(single, TEXTS, expected)
    assert embed(single, TEXTS, dimensions=40) == [embed(single, [each], dimensions=40)[0] for each in TEXTS]


def test_replicas_share_a_request_with_other_threads_and_steps(pair, expected):
    assert post(pair, "/embed", {"inputs": TEXTS * 4}).headers["x-replica"] == "0,1"
    assert post(pair, "/embed", {"inputs": TEXTS * 4}, headers={"x-replica": "1"}).headers["x-replica"] == "1"
    check_batches(pair, TEXTS, expected)


def test_a_query_does_not_wait_for_a_large_request(pair, expected):
    large, steps = TEXTS[-1:] * 1000, pair.metric(STEPS)
    with ThreadPoolExecutor(2) as pool:
        with stopped(*pair.shard_pids()):
            slow = pool.submit(embed, pair, large)
            wait_for_sequences(pair, 6)
            quick = pool.submit(lambda: (embed(pair, TEXTS[3:4]), pair.metric(STEPS) - steps))
            wait_for_sequences(pair, 7)
        answer, steps_meanwhile = quick.result()
        assert answer == expected[3:4] and steps_meanwhile < len(large) / 2
        assert slow.result() == expected[-1:] * len(large)


def test_a_client_that_leaves_frees_its_inputs(pair):
    url, body = urlsplit(pair.url), json.dumps({"inputs": TEXTS[-1:] * 500})
    head = f"POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    steps, dropped = pair.metric(STEPS), pair.metric("tgi_request_failure", err="dropped")
    with stopped(*pair.shard_pids()):
        with socket.create_connection((url.hostname, url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for_sequences(pair, 6)
        wait_for_metric(pair, "tgi_request_failure", dropped + 1, err="dropped")
        for gauge in ("tgi_queue_size", "tgi_batch_current_size", "lockstep_held_bytes"):
            assert pair.metric(gauge) == 0
    embed(pair, TEXTS[:1])
    assert pair.metric(STEPS) <= steps + 5  # two were sent to each replica


def test_a_request_outlives_its_replica_and_a_shutdown(pair, expected):
    """The last test of that server."""
    with ThreadPoolExecutor(1) as pool:
        with stopped(*pair.shard_pids()):
            answers = pool.submit(embed, pair, TEXTS * 8)
            wait_for_sequences(pair, 16)
            os.kill(pair.shard_pids(0)[0], signal.SIGKILL)
        assert answers.result() == expected * 8
        assert pair.metric("lockstep_resumed_requests_total") > 0
        with stopped(*pair.shard_pids(1)):
            answers = pool.submit(embed, pair, TEXTS * 8)
            wait_for_sequences(pair, 16)
            pair.process.terminate()
            wait_until(lambda: pair.get("/health").status_code == 503)
            assert pair.post("/embed", {"inputs": "a"}).status_code == 503
        assert answers.result() == expected * 8


def test_a_bad_request_computes_nothing(single):
    steps = single.metric(STEPS)
    for inputs, cause in [
        ([*TEXTS * 60, text(LENGTH - 1, 0), *TEXTS, text(LENGTH, 0)], f"[960] has {LENGTH + 1} tokens"),
        (["a"] * (MAX_POOL_INPUTS + 1), f"at most {MAX_POOL_INPUTS} items"),
    ]:
        response = single.post("/embed", {"inputs": inputs})
        assert response.status_code == 422 and cause in response.json()["error"]
    assert single.metric(STEPS) == steps


@pytest.mark.stress
def test_the_largest_requests_stay_within_the_memory_limit(single):
    most, pooled = MAX_POOL_INPUTS, single.metric(POOLED)
    bodies = [
        {"inputs": [text(1900, 0)] * most, "truncate_prompt_tokens": 32},
        {"inputs": [[20] * LENGTH] * most},
        {"inputs": "a" * 7_900_000},
        {"inputs": [[]] * 90_000},
        {"inputs": [[300] * 1_500_000]},
        {"inputs": ["ab"] * 1_300_000},
    ]
    peak = single.summed_pss()
    with ThreadPoolExecutor(len(bodies)) as pool:
        for round_ in [*([each] for each in bodies), bodies]:
            replies = [pool.submit(single.post, "/embed", body) for body in round_]
            while wait(replies, timeout=0.01).not_done:
                peak = max(peak, single.summed_pss())
            assert {each.result().status_code for each in replies} <= {200, 422, 429}
    assert single.metric(POOLED) >= pooled + 2 * most + 1
    assert peak <= MEMORY_LIMIT_MIB << 20
    wait_for_metric(single, "lockstep_held_bytes", 0)


@pytest.mark.stress
@pytest.mark.parametrize("flags", [(), ("--quantize", "int8")], ids=["int16", "int8"])
def test_a_reranker_on_any_shard_count(tmp_path, flags):
    model = write_bert(tmp_path, transformers.BertForSequenceClassification, num_labels=1)
    with Server(model, "--threads", 1, *flags) as one:
        scores = alone(one, TEXTS, rerank)
    with Server(model, "--threads", 2, "--num-shard", 2, *flags) as two:
        check_batches(two, TEXTS, scores, rerank)


@pytest.mark.stress
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_decoder_under_chunking_and_the_prefix_cache(tmp_path, family):
    """Beside full attention, one has windowed layers and the other recurrent ones."""
    model = write_family(tmp_path, family, max_position_embeddings=2048)
    edit_config(model, architectures=["TextModel"])
    prefix = random_ids(100, 0)
    inputs = [prefix[:shared] + random_ids(own, own) for shared in (0, 48, 100) for own in (1, 16, 28, 150)]
    with Server(model, "--threads", 1, env={"PREFIX_CACHING": "0"}) as plain:
        vectors = alone(plain, inputs)
    flags = ("--num-shard", 2, "--max-batch-prefill-tokens", 24, "--max-batch-total-tokens", 512)
    with Server(model, "--threads", 1, "--max-total-tokens", 250, *flags) as chunked:
        check_batches(chunked, inputs, vectors)
        assert chunked.metric("lockstep_cached_prompt_tokens_total") > 1000
        wait_for_metric(chunked, "lockstep_kv_used_blocks", 0)
