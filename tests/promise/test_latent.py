"""Latent attention in a server: the same bits under load, with DeepSeek's MTP head and with adapters."""

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import AdapterSettings
from lockstep.shard.planning.planner import make_planner
from tests.golden.models import integers
from tests.promise.answers import SEEDED, SMALL_FLAGS, ask, ask_all, random_ids, wait_for_drafts
from tests.shard.harness import settings_for
from tests.support.adapters import write_adapter
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.families import write_family
from tests.support.server import Server

STEM = random_ids(200, 0)
REQUESTS = [
    (STEM[: 31 * seed + 20], 50, {**SEEDED, "seed": seed, "temperature": 0.9 if seed % 2 else 20}) for seed in range(6)
]
TARGETS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]


def add_trailing_head(folder):
    tensors, last = read_tensors(folder), "model.layers.1."
    added = {name.removeprefix(last): each for name, each in tensors.items() if name.startswith(last)}
    added |= {f"{name}.weight": tensors["model.norm.weight"] for name in ("enorm", "hnorm", "shared_head.norm")}
    added["eh_proj.weight"] = ((integers("eh_proj", 96, 192) - 128) / 1024).bfloat16()
    write_tensors(folder, tensors | {f"model.layers.2.{name}": each.clone() for name, each in added.items()})
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_trailing_head(write_family(tmp_path_factory.mktemp("latent"), "deepseek_v3"))


def test_an_adapter_matches_peft_and_load_shards_and_the_mtp_head_change_no_bit(model, tmp_path):
    adapted = write_adapter(tmp_path / "tuned", model, target_modules=TARGETS)
    flags = (*SMALL_FLAGS, "--lora-adapters", f"tuned={tmp_path / 'tuned'}")
    requests = [*REQUESTS, (STEM[:20], 20, {"model": "tuned"})]
    with Server(model, *flags, "--speculate", 0, env={"PREFIX_CACHING": 0}) as server:
        alone = ask_all(server, requests, clients=1)
    with torch.inference_mode():
        expected = adapted(torch.tensor([STEM[:20] + alone[-1].ids])).logits[0, 19:-1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(alone[-1].logprobs), expected.amax(1), atol=0.02, rtol=0)

    crowded = ("--max-batch-prefill-tokens", 47, "--max-batch-total-tokens", 400)
    with Server(model, *flags, *crowded, "--num-shard", 2, "--speculate", 3, "--draft-model", "mtp") as server:
        wait_for_drafts(server, "mtp", temperature=20)
        assert ask_all(server, requests * 2, clients=14) == alone * 2
        assert server.metric("lockstep_preemptions_total") and ask(server, *requests[5][:2]).cached_tokens


def test_an_adapter_of_the_absorbed_matrices_is_refused(model, tmp_path):
    write_adapter(tmp_path, model, target_modules=["kv_b_proj"])
    with pytest.raises(StartupError, match="train one without kv_b_proj"):
        make_planner(settings_for(model, adapters=AdapterSettings(paths={"tuned": str(tmp_path)}, slots=1)))
