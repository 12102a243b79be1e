"""The worst grammars, templates and `n` stay inside --memory-limit, change no other answer, and give it back."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
import pytest

from lockstep.proto.settings import CPU_HELPER_BYTES
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until

MIB = 1 << 20
LIMIT_BYTES = 800 * MIB
GROWING = {"type": "regex", "value": r"[\w ]{100000}!"}  # its lexer grows by 90 KB for each token
BRANCHING = {"type": "regex", "value": "[a-z ]*[a-m][a-z ]{20}X"}  # 250,000 lexer states within 60 tokens
WIDE = {"properties": {f"key{n}": {"type": "string", "maxLength": n + 1} for n in range(2000)}, "required": ["key0"]}
EXPLODING = {"allOf": [{"anyOf": [{"properties": {f"k{i}_{n}": {"const": n}}} for n in range(6)]} for i in range(12)]}
TEMPLATE = "{{ ('x' * (hog | default(0))) | length }}{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    with Server(model, "--memory-limit", "800MiB", "--max-concurrent-requests", 256) as server:
        yield server


def bounded_string(most):
    return {"type": "regex", "value": f".{{{most - 1000},{most}}}!"}


def generate(server, grammar, count, seed=0):
    parameters = {"grammar": grammar, "max_new_tokens": count, "do_sample": True, "seed": seed}
    tokens = server.generate("Go:", **parameters)["details"]["tokens"]
    assert len(tokens) == count
    return [(token["id"], token["logprob"]) for token in tokens]


def chat(server, status, schema=None, messages=1, **body):
    conversation = [{"role": "user", "content": "word " * 30}] * messages
    form = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}} if schema else {}
    response = server.post("/v1/chat/completions", {"messages": conversation, "max_tokens": 8, **form, **body})
    assert response.status_code == status, response.text


def usage(server):
    """Bytes: the launch's summed PSS, and what the router and its helpers have allocated."""
    router, own = psutil.Process(server.router_pid()), []
    for process in (router, *router.children()):
        with suppress(psutil.NoSuchProcess):
            own.append((memory := process.memory_info()).rss - memory.shared)
    return {"launch": server.summed_pss(), "router": own[0], "helpers": sum(own[1:])}


@pytest.mark.parametrize(
    ("grammar", "count"),
    [(BRANCHING, 30), pytest.param(bounded_string(100_000), 1000, marks=pytest.mark.soak)],
    ids=["short", "full-length"],
)
def test_long_answers_do_not_use_up_a_grammar(server, grammar, count):
    first = generate(server, grammar, 8)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: generate(server, grammar, count, seed), range(4)))
    assert generate(server, grammar, 8) == first == together[0][:8]
    assert generate(server, grammar, count, seed=3) == together[3]


@pytest.mark.parametrize("scale", [1, pytest.param(6, marks=pytest.mark.soak)], ids=["short", "full-length"])
def test_the_worst_traffic_stays_within_the_limit_and_is_given_back(server, scale):
    chat(server, 200, {"type": "object"})
    chat(server, 200, chat_template_kwargs={"hog": 20 * MIB})  # by now every helper has started
    before = peak = usage(server)
    with ThreadPoolExecutor(64) as pool:
        calls = [
            *(pool.submit(generate, server, bounded_string(50_000 + n), 100 * scale) for n in range(16)),
            *(pool.submit(generate, server, GROWING, 25 * scale, seed) for seed in range(4)),
            pool.submit(generate, server, {"type": "regex", "value": "([a-z ]*[a-m][a-z ]{40}){50}"}, 8 + scale),
            pool.submit(chat, server, 200, WIDE, n=128),
            pool.submit(chat, server, 422, EXPLODING),
            pool.submit(chat, server, 422, messages=10_000),  # rendered, and then too long
            *(pool.submit(chat, server, 200, chat_template_kwargs={"hog": hog * MIB}) for hog in (7, 50, 50)),
            pool.submit(chat, server, 422, chat_template_kwargs={"hog": 200 * MIB}),
        ]
        while wait(calls, timeout=0.2).not_done:
            peak = {name: max(size, peak[name]) for name, size in usage(server).items()}
        for call in calls:
            call.result()
    wait_until(lambda: usage(server)["helpers"] < before["helpers"] + 16 * MIB, "the helpers to shrink")
    idle = usage(server)
    for name in before:
        print(f"\n{name}: {before[name] >> 20} MiB before, {peak[name] >> 20} at the peak, {idle[name] >> 20} idle")
    assert peak["launch"] < LIMIT_BYTES
    assert peak["helpers"] < before["helpers"] + CPU_HELPER_BYTES
    assert idle["router"] < before["router"] + 48 * MIB
