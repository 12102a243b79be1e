"""Asks a server for answers in a form that can be compared bit for bit: JSON carries a float32 exactly."""

import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import psutil

from tests.golden.models import integers
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.families import MODELS, write_family
from tests.support.server import wait_until

SMALL_VOCAB_SIZE = 300
SMALL_FLAGS = ("--threads", 1, "--max-client-batch-size", 32)
ENDLESS = 32_000  # tokens; minutes of work
STEPS = "tgi_batch_inference_count"
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7}


def write_small_model(folder, family="llama", seed=0, own_heads=False):
    """Eight KV heads, and so few likely tokens that it repeats itself: some drafts are kept and some are not."""
    heads = {} if own_heads else {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 16}
    sizes = heads | {"vocab_size": SMALL_VOCAB_SIZE, "max_position_embeddings": 32768}
    if family in MODELS:
        write_family(folder, family, tie_word_embeddings=False, **sizes)
    else:
        write_checkpoint(folder, family, seed, **sizes)
    tensors = read_tensors(folder)
    tensors["lm_head.weight"][:100] *= 0.1
    tensors["lm_head.weight"][100:106] *= 3
    tensors["lm_head.weight"][106:] *= 0.1
    write_tensors(folder, tensors)
    return folder


def add_mtp_head(folder, stack="model"):
    """Random, but it passes on mostly the embedding, so some of its guesses are right."""
    tensors = read_tensors(folder)
    last = {
        name.replace(f"{stack}.layers.1.", "mtp.layers.0."): each.clone()
        for name, each in tensors.items()
        if ".layers.1." in name
    }
    norms = {
        f"mtp.{name}.weight": tensors[f"{stack}.norm.weight"].clone()
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    write_tensors(
        folder, tensors | last | norms | {"mtp.fc.weight": ((integers("fc", 96, 192) - 128) / 1024).bfloat16()}
    )
    return folder


def random_ids(count, seed):
    return random.Random(seed).choices(range(3, SMALL_VOCAB_SIZE), k=count)


@dataclass
class Answer:
    ids: list
    logprobs: list
    top_logprobs: list
    cached_tokens: int = field(default=0, compare=False)  # of the whole call
    replica: str = field(default="", compare=False)


def body_for(prompt, new_tokens, options):
    fixed = {"ignore_eos": True, "logprobs": 2, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": new_tokens, **fixed, **GREEDY, **options}


def ask_together(server, prompts, new_tokens, **options):
    """The prompts of one call are admitted at once, so they are sure to share steps."""
    response = server.post("/v1/completions", body_for(prompts, new_tokens, options))
    assert response.status_code == 200, response.text
    cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    answers = []
    for choice in response.json()["choices"]:
        ids, scores = choice["token_ids"], choice["logprobs"]
        assert len(ids) == new_tokens or "response_format" in options
        assert None not in scores["token_logprobs"][1:], "a logprob is not finite"
        answers.append(
            Answer(ids, scores["token_logprobs"], scores["top_logprobs"], cached, response.headers["x-replica"])
        )
    return answers


def ask(server, prompt, new_tokens, **options):
    return ask_together(server, [prompt], new_tokens, **options)[0]


def ask_all(server, requests, clients):
    """Each request is (prompt, new tokens, options)."""
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda request: ask(server, *request[:2], **request[2]), requests))


@contextmanager
def stopped(*pids):
    """Holds processes still, so that a test knows what has not happened yet."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def send(server, prompt, new_tokens, **options):
    """Sends a request and gives its socket, without waiting for a reply."""
    url, body = urlsplit(server.url), json.dumps(body_for(prompt, new_tokens, options)).encode()
    connection = socket.create_connection((url.hostname, url.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    head += f"\r\nContent-Length: {len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)
    return connection


def wait_for_metric(server, name, value, **labels):
    wait_until(lambda: server.metric(name, **labels) == value, f"{name} to be {value}")


def fingerprint(server):
    return server.post("/v1/completions", {"prompt": [5], "max_tokens": 1}).json()["system_fingerprint"]


def kept_drafts(server, source):
    return server.metric("lockstep_draft_source_tokens_total", source=source)


def wait_for_drafts(server, source="self", **options):
    """Until one more of its drafts has been kept. The model's copy drafts only once every rank has it."""
    before = kept_drafts(server, source)

    def has_drafted():
        ask(server, random_ids(20, 0), 100, **SEEDED | options)
        return kept_drafts(server, source) > before

    wait_until(has_drafted, f"a draft from {source}")
