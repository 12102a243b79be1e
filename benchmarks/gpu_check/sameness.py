"""Ids and logprobs through the server, against those of lone requests with no graph, cache, chunk or draft."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.checkpoints import write_adapter, write_idefics3
from benchmarks.gpu_check.gguf_model import write_q4_k_m
from benchmarks.gpu_check.scale import Finding, Setup
from benchmarks.gpu_check.server import Body, Server, random_image, random_prompt

PLAIN_ENV = {"PREFIX_CACHING": "0", "PREFILL_CHUNKING": "0", "SPECULATE": "0"}
LATE_COMPILE = "compiled after warm-up"


def check_model(name: str, setup: Setup) -> Iterator[Finding]:
    """One of the scale's models, with no flag that changes its arithmetic."""
    yield from _compare_features(setup, setup.checkpoint(name), _requests(setup))


def check_quantized_experts(setup: Setup) -> Iterator[Finding]:
    flags = ("--quantize", "fp8", "--kv-cache-dtype", "fp8")
    yield from _compare_features(setup, setup.checkpoint("experts"), _requests(setup), *flags)


def check_adapters_on_4_bits(setup: Setup) -> Iterator[Finding]:
    """Most requests have an adapter, and the model is its own draft model."""
    adapter = write_adapter(setup.folder / "adapter", setup.scale.dense)
    flags = ("--quantize", "int4", "--lora-adapters", f"a={adapter}")
    model = setup.checkpoint("dense")
    requests = [{**request, "model": "a" if index % 3 else "tgi"} for index, request in enumerate(_requests(setup))]
    yield from _compare_features(setup, model, requests, *flags, drafting=("--draft-model", model))


def check_gguf(setup: Setup) -> Iterator[Finding]:
    yield from _compare_features(setup, write_q4_k_m(setup.folder / "model.gguf", setup.scale.dense), _requests(setup))


def check_images(setup: Setup) -> Iterator[Finding]:
    model, requests = write_idefics3(setup.folder / "vision", setup.scale.dense, setup.scale.tower, setup.device), []
    for index, request in enumerate(_requests(setup)):
        content = [random_image(index), {"type": "text", "text": "What is in this picture, and where?"}]
        del request["prompt"]
        requests.append({**request, "messages": [{"role": "user", "content": content}], "logprobs": True})
    yield from _compare_features(setup, model, requests)


def check_several_gpus(setup: Setup) -> Iterator[Finding]:
    if setup.gpus < 2:
        yield Finding("not run: NCCL ranks, replicas and simultaneous launches need two GPUs")
        return
    model, requests, limits = setup.checkpoint("dense"), _requests(setup), _limits(setup)
    with ExitStack() as stack:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(setup.gpus)))).split(",")
        envs = [{**PLAIN_ENV, "CUDA_VISIBLE_DEVICES": card} for card in visible[: setup.gpus]]
        first, *others = [stack.enter_context(Server(setup, model, *limits, env=env)) for env in envs]
        first.wait_until_ready()
        expected = [first.complete(request) for request in requests]
        for index, server in enumerate(others, 1):
            server.wait_until_ready()
            yield compare(f"a simultaneous launch on GPU {index}", server.complete_together(requests), expected)
    layouts = [("--num-shard", count) for count in (2, 4, 8) if count <= setup.gpus]
    for flag, count in [*layouts, ("--num-replicas", 2)]:
        with Server(setup, model, *limits, flag, count, "--speculate", 3) as server:
            server.wait_until_ready()
            yield compare(f"{flag} {count}", server.complete_together(requests), expected)


def _compare_features(
    setup: Setup, model: Path, requests: list[Body], *flags: str, drafting: tuple[object, ...] = ()
) -> Iterator[Finding]:
    """Both launches share one GPU and one cold compile cache."""
    shared, chunk = [*_limits(setup), *flags], setup.scale.prompt_tokens // 4 + 1
    with (
        Server(setup, model, *shared, "--cuda-graphs", 0, env=PLAIN_ENV) as plain,
        Server(setup, model, *shared, *drafting, "--speculate", 3, "--max-batch-prefill-tokens", chunk) as full,
    ):
        plain.wait_until_ready()
        full.wait_until_ready()
        expected = [plain.complete(request) for request in requests]
        yield compare("in a batch", plain.complete_together(requests), expected)
        yield compare("with graphs, chunks and drafts", [full.complete(request) for request in requests], expected)
        yield compare("with those, cached and in a batch", full.complete_together(requests), expected)
        drafts = full.metric("lockstep_accepted_draft_tokens_total")
        cached = full.metric("lockstep_cached_prompt_tokens_total")
        yield Finding(f"{drafts:.0f} drafts were accepted and {cached:.0f} tokens were cached", min(drafts, cached) > 0)
        yield Finding("nothing compiles after warm-up", LATE_COMPILE not in plain.log() + full.log())


def _limits(setup: Setup) -> list[object]:
    length = setup.scale.prompt_tokens + setup.scale.new_tokens
    return ["--max-total-tokens", length, "--max-batch-total-tokens", 16 * length, "--cuda-memory-fraction", 0.45]


def _requests(setup: Setup) -> list[Body]:
    longest = setup.scale.prompt_tokens
    styles: list[Body] = [
        {},
        {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3},
        {"logit_bias": {"300": 100}},  # random weights seldom repeat themselves, and drafts come from repeats
        {"temperature": 1, "logit_bias": {"300": 100, "301": 97}},
    ]
    common = {"max_tokens": setup.scale.new_tokens, "logprobs": 3}
    return [
        {**common, **style, "prompt": random_prompt(index, length), "seed": index}
        for index, style in enumerate(styles)
        for length in (3 + index, longest // (index + 1))
    ]


def compare(what: str, actual: list[Body], expected: list[Body]) -> Finding:
    differing = sum(ours["logprobs"] != theirs["logprobs"] for ours, theirs in zip(actual, expected, strict=True))
    tokens = sum(len(answer["logprobs"]["content" if "message" in answer else "token_logprobs"]) for answer in actual)
    return Finding(
        f"{what}: {differing} of {len(actual)} answers differ ({tokens} tokens)", tokens > 0 and not differing
    )
