"""What real launches take, against what their plan said."""

import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import LAUNCHER, TIMEOUT_S, Server

MIB = 1 << 20


def planned(text, row):
    size, unit = re.search(rf"^ *{row} +([\d.]+) ([MG])iB", text, re.MULTILINE).groups()
    return float(size) * MIB * {"M": 1, "G": 1024}[unit]


def status_bytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize(
    ("requests", "prompt_tokens"), [(8, 1100), pytest.param(8, 7999, marks=pytest.mark.soak, id="full-length")]
)
def test_regression_d_prompt_logprobs_of_a_full_batch_stay_within_the_plan(tmp_path, requests, prompt_tokens):
    """Llama 3.1 70B's heads and vocabulary on 2 shards. The logits of one such step would take 4.5 GB at once."""
    shape = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 8, "max_position_embeddings": 131072}
    model = write_checkpoint(tmp_path, vocab_size=128256, **shape)
    flags = {
        "--num-shard": 2,
        "--max-input-tokens": prompt_tokens,
        "--max-total-tokens": prompt_tokens + 1,
        "--max-batch-prefill-tokens": 8800,
        "--max-batch-total-tokens": requests * (prompt_tokens + 16),
    }

    def score(seed):
        prompt = random.Random(seed).choices(range(3, 128256), k=prompt_tokens)
        response = server.post("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 5, "max_tokens": 1})
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["logprobs"]

    with Server(model, *(word for pair in flags.items() for word in pair)) as server, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(score, seed) for seed in range(requests)]
        peak = server.summed_pss()
        while wait(answers, timeout=0.2).not_done:
            peak = max(peak, server.summed_pss())
        for answer in answers:
            logprobs = answer.result()
            assert all(logprob < 0 for logprob in logprobs["token_logprobs"][1:prompt_tokens])
            assert all(logprobs["top_logprobs"][1:prompt_tokens])
            assert len(logprobs["token_logprobs"]) >= prompt_tokens
        assert max(peak, server.summed_pss()) <= planned(server.log(), "whole launch") < 2048 * MIB
        # The kernel's high-water mark misses no peak. The libraries' pages, which ranks share, are left out.
        for pid in server.shard_pids():
            assert status_bytes(pid, "VmHWM") - status_bytes(pid, "RssFile") <= planned(server.log(), "each shard")


@pytest.fixture(scope="module")
def launches(real_model):
    """For 1 and 3 shards: the log, the summed PSS and each rank's own memory, after one long answered prompt."""
    measured = {}
    for shards in (1, 3):
        with Server(real_model, "--num-shard", shards, "--threads", 1, "--max-total-tokens", 2048) as server:
            server.generate("one two three four " * 40, max_new_tokens=2)
            ranks = [status_bytes(pid, "RssAnon") for pid in server.shard_pids()]
            measured[shards] = server.log(), server.summed_pss(), ranks
    return measured


def test_a_launch_takes_under_700_mb_beyond_its_weights_and_leaves_most_of_the_pool_untouched(launches):
    log, pss, _ = launches[1]
    assert pss - planned(log, "weights") < 700e6


def test_each_rank_holds_only_its_slice(launches):
    (log, _, (alone,)), (_, _, ranks) = launches[1], launches[3]
    assert len(ranks) == 3
    # A rank has two fifths of the weights. The margin is for huge pages, which the kernel gives only when it has them.
    assert alone - max(ranks) > 0.3 * planned(log, "weights")


def test_lockstep_plan_needs_only_the_config(small_model, tmp_path):
    (tmp_path / "config.json").write_bytes((small_model / "config.json").read_bytes())
    command = [LAUNCHER.with_name("lockstep"), "plan", "--model-id", tmp_path, "--device-memory", "80GB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 0 < planned(done.stdout, "KV cache") < planned(done.stdout, "each GPU") <= 80e9
