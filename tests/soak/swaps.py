"""An adapter that is replaced over and over, while the clients that it waits for hang up in the middle of a prompt."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak import traffic
from tests.support import raw_http

SWAPPED = "policy"
PROMPT_TOKENS = 320  # several steps


def swap(server, random, old, new):
    """Replaces `old` by `new`, both also served under their own names. Gives two answers that must be equal.

    A witness follows the client that leaves, with the same prompt and weights, and so takes the blocks that it left.
    """
    if random.random() < 0.2:  # then the slot is used afresh
        server.post("/v1/unload_lora_adapter", {"lora_name": SWAPPED})
    _load(server, old)
    prompt = random.choices(range(100, 1000), k=PROMPT_TOKENS)
    body = {"prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    scored = {**body, "model": SWAPPED, "echo": True}  # which makes its steps long

    def last_logprobs(body):
        return traffic.post("/v1/completions", body, server)["choices"][0]["logprobs"]["token_logprobs"][-2:]

    began = time.monotonic()
    expected = last_logprobs({**scored, "cache_salt": "apart"})
    prompt_s = min(time.monotonic() - began, 2)
    with ThreadPoolExecutor(2) as pool:
        with raw_http.connect(server.url) as leaver:
            leaver.sendall(raw_http.post("/v1/completions", scored))
            loading = pool.submit(_load, server, new)
            time.sleep(random.uniform(0.2, 0.9) * prompt_s)
        witness = pool.submit(last_logprobs, {**body, "model": old})
        loading.result()
        return expected, witness.result()


def _load(server, name):
    traffic.post("/v1/load_lora_adapter", {"lora_name": SWAPPED, "lora_path": name}, server)
