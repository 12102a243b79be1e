"""Failures that other servers had in production, each from features that worked one at a time.

Tiny models have the real head counts, vocabularies and flags. Every answer must have the bits of a lone request on one
shard, with no prefix cache and no speculation. Long forms are marked `soak`, and the larger real model `real`.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import snapshot_download

from tests.conftest import REAL_REVISION
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.server import Server

PLAIN = {"PREFIX_CACHING": "0", "SPECULATE": "0"}
LONG = [pytest.mark.soak, pytest.mark.timeout(3600)]
REAL_MODELS = ["SmolLM2-135M-Instruct", pytest.param("SmolLM2-360M-Instruct", marks=pytest.mark.real)]
REVISIONS = {"SmolLM2-135M-Instruct": REAL_REVISION}
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]

A_FLAGS = ["--quantize", "fp8", "--max-input-tokens", 9000, "--max-total-tokens", 9999]
A_SAMPLING = {"temperature": 0.3, "top_k": 50, "top_p": 0.8, "seed": 42}
B_FLAGS = ["--dtype", "float16", "--quantize", "fp8", "--kv-cache-dtype", "fp8", "--max-batch-size", 256]
B_FLAGS += ["--max-concurrent-requests", 256, "--max-client-batch-size", 256]
C_FLAGS = ["--max-input-tokens", 13848, "--max-total-tokens", 16384, "--max-client-batch-size", 32]
C_FLAGS += ["--payload-limit", "8MB"]  # one call carries all 32 prompts


def download(name):
    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return snapshot_download(f"HuggingFaceTB/{name}", revision=REVISIONS.get(name), **patterns)


def complete(server, prompts, new_tokens, **sampling):
    """Each prompt's text, ids and raw logprobs. The prompts of one call are admitted at once, so they share steps."""
    body = {"prompt": prompts, "max_tokens": new_tokens, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    response = server.post("/v1/completions", {**body, "temperature": 0, **sampling}, timeout=3600)
    assert response.status_code == 200, response.text
    choices = response.json()["choices"]
    assert all(len(choice["token_ids"]) == new_tokens for choice in choices)
    assert all(None not in choice["logprobs"]["token_logprobs"] for choice in choices)
    return [(choice["text"], choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def random_prompts(vocab_size, lengths):
    rng = random.Random(0)
    return [rng.choices(range(3, vocab_size), k=length) for length in lengths]


def check_a(model, prompt, stop, new_tokens, flags):
    """Returns the answer's text. Warped logprobs are often exactly 0, so the raw ones are compared as well."""

    def ask(server):
        native = server.generate(prompt, do_sample=False, stop=stop, max_new_tokens=new_tokens, **A_SAMPLING)
        return native, complete(server, [prompt], new_tokens, **A_SAMPLING)

    with Server(model, *flags, env=PLAIN) as server:
        alone = ask(server)
    with Server(model, *flags, "--speculate", 6) as server, ThreadPoolExecutor(3) as pool:
        assert ask(server) == alone
        accepted = server.metric("lockstep_accepted_draft_tokens_total")
        assert 0 < accepted < server.metric("lockstep_draft_tokens_total")

        # Others branch off the cached prompt and take blocks in turn, so that no sequence's lie in a row.
        branches = [prompt[: len(prompt) * part // 4] + " else" * part for part in (1, 2, 3)]
        traffic = pool.submit(complete, server, branches, new_tokens, temperature=1, seed=1)
        assert list(pool.map(ask, [server] * 2)) == [alone] * 2
        traffic.result()
        assert ask(server) == alone
        assert server.metric("lockstep_cached_prompt_tokens_total") > 0
    return alone[0]["generated_text"]


@pytest.mark.parametrize(("prompt_tokens", "new_tokens"), [(700, 100), pytest.param(9000, 999, marks=LONG)])
def test_a_fp8_with_speculation_and_a_prefix_cache(tmp_path, prompt_tokens, new_tokens):
    """Qwen2.5-Coder answered one seeded request differently from call to call, often with garbage."""
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 16, "rope_theta": 1e6}
    model = write_checkpoint(
        tmp_path, "qwen2", vocab_size=152064, special_tokens=FIM_TOKENS, max_position_embeddings=32768, **heads
    )
    # A random model never repeats itself. One with few likely tokens does, so some drafts are kept and some are not.
    tensors = read_tensors(model)
    tensors["lm_head.weight"][:1000] *= 0.1
    tensors["lm_head.weight"][1008:] *= 0.1
    write_tensors(model, tensors)

    code = "".join(random.Random(0).choices("0123456789+-*/=(),:", k=prompt_tokens - 3))  # a token a character
    prompt = f"<|fim_prefix|>{code[:-100]}<|fim_suffix|>{code[-100:]}<|fim_middle|>"
    assert check_a(model, prompt, FIM_TOKENS, new_tokens, A_FLAGS)


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_on_a_real_model(name):
    code = "def mean_of_X(X):\n    total = sum(X)\n    count = len(X)\n    return total / count\n\n\n"
    examples = "".join(code.replace("X", name) for name in ("values", "weights", "prices"))
    prompt = f"<file_sep>means.py\n{examples}def mean_of_numbers(numbers):"
    flags = [*A_FLAGS, "--config-override", "max_position_embeddings=9999"]
    text = check_a(download(name), prompt, ["<|im_end|>", "<file_sep>"], 32, flags)
    assert code.replace("X", "numbers").strip() in "def mean_of_numbers(numbers):" + text


def check_b(model, prompts, batch_size, new_tokens):
    """Returns the answers' texts. Waves of several lengths join and leave while the others run."""
    with Server(model, *B_FLAGS, "--max-batch-prefill-tokens", 512, env=PLAIN) as server:
        alone = [complete(server, [prompt], new_tokens)[0] for prompt in prompts]
        copies, lengths = batch_size // len(prompts) // 4, [new_tokens * part // 4 for part in (4, 3, 2, 4)]
        with ThreadPoolExecutor(4) as pool:
            waves = list(pool.map(lambda length: complete(server, prompts * copies, length), lengths))
    for length, answers in zip(lengths, waves, strict=True):
        expected = [(ids[:length], logprobs[:length]) for _, ids, logprobs in alone]
        assert [answer[1:] for answer in answers] == expected * copies
    return [text for text, _, _ in alone]


@pytest.mark.parametrize("new_tokens", [48, pytest.param(1000, marks=LONG)])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_b_fp8_weights_and_cache_under_in_flight_batching(tmp_path, family, new_tokens):
    """Llama and Mixtral were fine alone, and garbage in a batch."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 16}
    experts = {"num_local_experts": 8} if family == "mixtral" else {}
    model = write_checkpoint(tmp_path, family, vocab_size=32000, tokenizer="sentencepiece", **heads, **experts)
    texts = check_b(model, random_prompts(32000, [1, 7, 16, 17, 31, 48, 65, 120]), 256, new_tokens)
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize("name", REAL_MODELS)
def test_b_on_a_real_model(name):
    facts = {
        "The capital of France is": "Paris",
        "Monday, Tuesday, Wednesday,": "Thursday, Friday",
        "The months are January, February, March,": "April, May",
        "Counting to twenty: 1, 2, 3, 4, 5,": "6, 7, 8",
    }
    texts = check_b(download(name), list(facts), 32, 16)
    assert all(fact in text for fact, text in zip(facts.values(), texts, strict=True)), texts


@pytest.mark.stress
@pytest.mark.parametrize(
    ("prompt_tokens", "new_tokens", "batch_sizes"), [(1100, 16, [4, 32]), pytest.param(13848, 300, [32], marks=LONG)]
)
def test_c_long_contexts_on_eight_shards(tmp_path, prompt_tokens, new_tokens, batch_sizes):
    """CodeLlama-70B, with one KV head a shard, crashed or looped in split decode attention from four requests up."""
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 16, "rope_theta": 1e6}
    model = write_checkpoint(
        tmp_path, vocab_size=32016, tokenizer="sentencepiece", max_position_embeddings=16384, **heads
    )
    prompts = random_prompts(32016, [prompt_tokens, prompt_tokens - 85, prompt_tokens // 2, prompt_tokens // 4])
    with Server(model, *C_FLAGS, env=PLAIN) as server:
        alone = [complete(server, [prompt], new_tokens, repetition_penalty=1.1)[0] for prompt in prompts]
    assert all(len(set(ids[:16])) > 8 for _, ids, _ in alone), "an answer that loops would hide a fault"

    with Server(model, *C_FLAGS, "--num-shard", 8) as server:
        for batch_size in batch_sizes:
            copies = batch_size // len(prompts)
            assert complete(server, prompts * copies, new_tokens, repetition_penalty=1.1) == alone * copies
