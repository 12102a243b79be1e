"""The memory plan, from config.json alone."""

import json
import re
from dataclasses import replace

import pytest

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits, MemorySettings, ModelSettings
from lockstep.shard.devices import cpu
from lockstep.shard.planning import sharing
from lockstep.shard.planning.drafting import with_default_drafter
from lockstep.shard.planning.planner import make_planner
from lockstep.shard.planning.pools import KV_ROW, WINDOW_ROW
from lockstep.shard.planning.report import as_json, render
from tests.shard.harness import Loaded, settings_for

MIB, GIB = 1 << 20, 1 << 30
LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16"}
SMOLLM2_360M = LLAMA | {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
DEEPSEEK_V3 = {  # transformers' defaults are its sizes
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
CARD_BYTES = int(79.15 * GIB)


@pytest.fixture
def planner_for(tmp_path):
    def make(config=SMOLLM2_360M, device="cpu", world_size=1, model=None, memory=None, **limits):
        (tmp_path / "config.json").write_text(json.dumps(config))
        usual = {"device_bytes": 256 * GIB if device == "cpu" else CARD_BYTES, "reserved_bytes": 300 * MIB}
        settings = settings_for(
            ModelSettings(model_id="planned", path=str(tmp_path), **model or {}),
            limits=BatchLimits(**limits),
            memory=MemorySettings(**usual | {"local_shards": world_size} | (memory or {})),
            device=device,
            world_size=world_size,
        )
        return make_planner(settings)

    return make


def pool_tokens(plan):
    return 16 * (plan.capacity.num_blocks - 1)


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 2 * GIB}),
        ("0::/pod/app", {"pod/memory.max": 2 * GIB, "pod/app/memory.max": "max"}),
        ("0::/pod/app", {"pod/memory.max": 3 * GIB, "pod/app/memory.high": 2 * GIB, "other/memory.max": GIB}),
        ("4:memory:/docker/3f2\n3:cpu,cpuacct:/\n0::/", {"memory/memory.limit_in_bytes": 2 * GIB}),
        ("4:memory:/a:b", {"memory/a:b/memory.limit_in_bytes": 2 * GIB, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_memory_follows_the_cgroup(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(cpu.os, "sysconf", {"SC_PHYS_PAGES": 256 * GIB // 4096, "SC_PAGE_SIZE": 4096}.get)
    assert cpu.memory_bytes(tmp_path) == 256 * GIB
    write_tree(tmp_path, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert cpu.memory_bytes(tmp_path) == 2 * GIB


def test_a_launch_fits_a_small_cgroup_whatever_limit_it_is_given(planner_for, monkeypatch):
    monkeypatch.setattr(cpu, "memory_bytes", lambda: 2 * GIB)
    monkeypatch.setattr(cpu, "RUNTIME_BYTES", 320 * MIB)
    for limit in (None, 64 * GIB):
        planner = planner_for(memory={"device_bytes": None, "limit_bytes": limit})
        plan = planner.plan()
        assert planner.charged_bytes(plan) <= 2 * GIB
        assert pool_tokens(plan) >= plan.capacity.max_total_tokens >= 4096


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_default_cpu_pool_is_a_tenth_of_memory(planner_for, world_size):
    plan = planner_for(world_size=world_size, memory={"device_bytes": 24 * GIB}).plan()
    assert 0.099 * 24 * GIB < world_size * plan.rows[KV_ROW] <= 0.1 * 24 * GIB
    capacity = plan.capacity
    assert (capacity.max_input_tokens, capacity.max_total_tokens, capacity.max_step_tokens) == (8191, 8192, 512)


def test_the_default_cpu_pool_holds_one_longest_sequence(planner_for):
    assert pool_tokens(planner_for(LLAMA_8B, memory={"device_bytes": 64 * GIB}).plan()) == 131072
    tight = planner_for(LLAMA_8B, memory={"device_bytes": 24 * GIB})
    plan = tight.plan()
    assert 16384 < plan.capacity.max_total_tokens <= pool_tokens(plan) < 131072
    assert tight.charged_bytes(plan) < 21 * GIB


@pytest.mark.parametrize("local_shards", [1, 2, 4])
def test_a_memory_limit_is_shared_by_every_process_and_filled(planner_for, local_shards):
    planner = planner_for(memory={"limit_bytes": 8 * GIB, "local_shards": local_shards})
    plan = planner.plan()
    assert planner.front_bytes(plan) > 300 * MIB + local_shards * 100 * pool_tokens(plan)
    assert 8 * GIB - local_shards * MIB < planner.front_bytes(plan) + local_shards * plan.rank_bytes <= 8 * GIB


def test_max_batch_total_tokens_caps_the_pool_and_the_derived_lengths(planner_for):
    plan = planner_for(max_batch_total_tokens=512).plan()
    assert (pool_tokens(plan), plan.capacity.max_total_tokens, plan.capacity.max_input_tokens) == (512, 512, 511)
    planner = planner_for(max_batch_total_tokens=10**9, memory={"limit_bytes": 4 * GIB})
    assert planner.charged_bytes(planner.plan()) <= 4 * GIB


DEFAULT_DRAFTS = {"speculate": 4, "self_draft_if_room": True}


def test_the_default_plan_has_a_row_for_the_copy_and_the_same_cache(planner_for):
    plain = planner_for(**DEFAULT_DRAFTS)
    planner, plan = with_default_drafter(plain, without := plain.plan())
    assert 0.25 < plan.rows["draft model"] / plan.rows["weights"] <= 0.35 and plan.rows["loading"]
    assert plan.rows[KV_ROW] == without.rows[KV_ROW] and plan.kv_tokens == without.kv_tokens
    assert re.search(r"draft model +[\d.]+ MiB  a 4-bit copy", render(planner, plan))


@pytest.mark.parametrize(
    "options",
    [
        {"model": {"quantize": "int8"}},
        {"config": SMOLLM2_360M | {"num_hidden_layers": 8}},
        {"config": SMOLLM2_360M | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}},
        {"self_draft_if_room": False},
    ],
)
def test_the_copy_is_left_out_where_it_would_not_gain(planner_for, options):
    plain = planner_for(**DEFAULT_DRAFTS | options)
    assert with_default_drafter(plain, plain.plan())[0] is plain


@pytest.mark.parametrize("limits", [{}, {"max_total_tokens": 2048, "max_batch_total_tokens": 12_000}])
def test_the_copy_never_lowers_a_limit_or_refuses_a_launch(planner_for, limits):
    drafted = set()
    for limit in range(1700 * MIB, 3000 * MIB, 200 * MIB):
        plain = planner_for(memory={"limit_bytes": limit + cpu.RUNTIME_BYTES - 320 * MIB}, **DEFAULT_DRAFTS | limits)
        planner, plan = with_default_drafter(plain, without := plain.plan())
        assert planner.charged_bytes(plan) <= planner.budget_bytes
        assert plan.capacity.max_total_tokens == without.capacity.max_total_tokens
        assert plan.kv_tokens >= without.kv_tokens / (1 if limits else 2)
        drafted.add("draft model" in plan.rows)
    assert drafted == {False, True}


@pytest.mark.parametrize("short", [0, 1])
def test_the_copy_gives_way_to_other_launches_before_the_cache_does(planner_for, monkeypatch, short):
    monkeypatch.setattr(sharing, "claim_memory", lambda _, needed, growth, held: needed + growth - short)
    plain = planner_for(**DEFAULT_DRAFTS)
    planner, plan = sharing.claim_plan(plain, None)
    assert planner.self_drafts == (not short) and plan.kv_tokens == plain.plan().kv_tokens


def test_given_limits_are_kept(planner_for):
    limits = {"max_input_tokens": 7000, "max_total_tokens": 7999, "max_batch_prefill_tokens": 8000, "max_batch_size": 3}
    capacity = planner_for(**limits).plan().capacity
    assert [value for _, value in capacity.ListFields()][1:] == list(limits.values())


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_total_tokens": 9000}, "--max-total-tokens is 9000, but the model has 8192 positions"),
        ({"max_input_tokens": 8192}, "--max-input-tokens is 8192, but the model has 8192 positions"),
        ({"max_input_tokens": 64, "max_total_tokens": 64}, "--max-input-tokens is 64, but --max-total-tokens is 64"),
        ({"max_total_tokens": 600, "max_batch_total_tokens": 512}, "is 512, but --max-total-tokens is 600"),
        ({"max_input_tokens": 600, "max_batch_total_tokens": 512}, "is 512, but --max-input-tokens is 600"),
    ],
)
def test_limits_that_contradict_are_named(planner_for, limits, message):
    with pytest.raises(StartupError, match=message):
        planner_for(**limits).plan()


@pytest.mark.parametrize("limits", [{}, {"max_total_tokens": 8000}])
def test_the_memory_limit_that_a_refusal_names_is_the_least_that_fits(planner_for, limits):
    with pytest.raises(StartupError, match=r"weights \d.* MiB.*but --memory-limit is 512.0 MiB") as refused:
        planner_for(world_size=2, memory={"limit_bytes": 512 * MIB}, **limits).plan()
    least = int(re.search(r"raise --memory-limit to (\d+)MiB", str(refused.value))[1]) * MIB
    planner = planner_for(world_size=2, memory={"limit_bytes": least}, **limits)
    assert planner.charged_bytes(planner.plan()) <= least
    with pytest.raises(StartupError):
        planner_for(world_size=2, memory={"limit_bytes": least - MIB}, **limits).plan()


def test_llama_70b_on_two_cards_is_told_which_fraction_fits(planner_for):
    def plan_at(fraction, world_size=2):
        limits = {"max_input_tokens": 7000, "max_total_tokens": 8000, "max_batch_prefill_tokens": 8000}
        return planner_for(LLAMA_70B, "cuda:0", world_size, memory={"cuda_fraction": fraction}, **limits).plan()

    with pytest.raises(StartupError, match=r"weights 65.7\d GiB.*0.85 of 79.15 GiB is 67.28 GiB") as refused:
        plan_at(0.85)
    fraction = float(re.search(r"raise --cuda-memory-fraction to (0\.\d+)", str(refused.value))[1])
    plan = plan_at(fraction)
    assert plan.rank_bytes <= fraction * CARD_BYTES
    assert pool_tokens(plan) >= 8000
    with pytest.raises(StartupError):
        plan_at(fraction - 0.01)
    with pytest.raises(StartupError, match="raise --num-shard to 2, or pass --quantize"):
        plan_at(1.0, world_size=1)


def test_a_model_too_large_for_its_gpus_is_told_how_many_it_needs(planner_for):
    def plan_on(count):
        return planner_for(DEEPSEEK_V3, "cuda:0", count, memory={"device_bytes": 143771 * MIB}).plan()

    with pytest.raises(StartupError, match=r"raise --num-shard to 5 \(6 for sequences of 163,840 tokens\)"):
        plan_on(1)
    plan = plan_on(6)
    assert plan.capacity.max_total_tokens == 163840
    assert plan.rows[KV_ROW] == 16 * plan.capacity.num_blocks * (61 * (512 + 64) * 2 + 4)  # latent rows, and an id


def test_more_shards_are_not_advised_where_no_count_fits(planner_for):
    with pytest.raises(StartupError, match="; choose a smaller model"):
        planner_for(device="cuda:0", memory={"device_bytes": 512 * MIB}).plan()


def test_a_share_of_a_card_gives_one_kv_size_whatever_is_free(planner_for):
    planner = planner_for(LLAMA_8B, "cuda:0", memory={"cuda_fraction": 0.3})
    plan = planner.plan()
    assert 0.3 * CARD_BYTES - 3 * MIB < plan.rank_bytes <= 0.3 * CARD_BYTES
    assert re.search(r"each GPU +23.7\d GiB +--cuda-memory-fraction 0.3 of 79.15 GiB", render(planner, plan))


def test_the_plan_as_json_adds_up(planner_for):
    planner = planner_for(LLAMA_8B, "cuda:0", model={"quantize": "fp8"})
    plan = json.loads(as_json(planner, planner.plan()))
    assert sum(plan["shard_bytes"].values()) == plan["planned_bytes"] <= plan["budget_bytes"] == CARD_BYTES
    assert plan["shard_bytes"]["kv_cache"] // plan["max_batch_total_tokens"] == pytest.approx(
        32 * 8 * 2 * 128 * 2, 1e-3
    )
    assert (plan["quantize"], plan["kv_cache_dtype"], plan["max_total_tokens"]) == ("fp8", "bfloat16", 131072)


def test_only_a_cache_that_was_asked_for_is_held_against_other_launches(planner_for):
    def claimed(**options):
        planner = planner_for(**options)
        needed, growth = planner.claimed_bytes(planner.plan())
        assert needed + growth == planner.charged_bytes(planner.plan())
        return needed, growth

    needed, growth = claimed()
    assert needed < 2 * GIB and growth > 20 * GIB
    assert claimed(max_total_tokens=8192)[0] > needed + 200 * MIB
    assert claimed(memory={"limit_bytes": 8 * GIB})[1] == claimed(max_batch_total_tokens=50_000)[1] == 0


def test_windowed_layers_hold_only_their_window(planner_for):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 5
    config = LLAMA_8B | {"model_type": "qwen2", "num_hidden_layers": 30, "layer_types": kinds}
    planner = planner_for(
        config | {"use_sliding_window": True, "sliding_window": 1024}, "cuda:0", max_total_tokens=32000
    )
    plan, whole = planner.plan(), 32000 * 30 * 8 * 2 * 128 * 2
    assert whole / 6 < json.loads(as_json(planner, plan))["sequence_bytes"] < whole / 5
    assert re.search(r"windowed KV .* in windows of 1,024\n(.|\n)*, 19% of what", render(planner, plan))
    assert CARD_BYTES - 3 * MIB < plan.rank_bytes <= CARD_BYTES
    assert plan.kv_tokens / 32000 * whole > 1.5 * (plan.rows[KV_ROW] + plan.rows[WINDOW_ROW])


def test_a_window_that_no_sequence_outgrows_gets_no_pool(planner_for):
    config = LLAMA_8B | {"model_type": "mistral", "sliding_window": 4096}
    assert WINDOW_ROW not in planner_for(config, "cuda:0", max_total_tokens=4096).plan().rows
    assert WINDOW_ROW in planner_for(config, "cuda:0", max_total_tokens=4097).plan().rows


@pytest.mark.parametrize(
    ("options", "name", "head_bytes"),
    [
        ({}, "int16", 2 * 64 + 4),
        ({"dtype": "float32"}, "float32", 4 * 64),
        ({"dtype": "float32", "kv_cache_dtype": "int16"}, "int16", 2 * 64 + 4),
    ],
)
def test_the_cpus_cache_is_int16_with_its_scales_unless_float32_is_asked_for(planner_for, options, name, head_bytes):
    planner = planner_for(SMOLLM2_360M | {"torch_dtype": "float32"}, model=options)
    plan = planner.plan()
    assert planner.kv_dtype_name == name
    assert plan.rows[KV_ROW] == plan.capacity.num_blocks * 16 * (32 * 5 * 2 * head_bytes + 4)


@pytest.mark.parametrize("name", ["int16", "float32"])
def test_a_gpu_refuses_the_cpus_cache_types(planner_for, name):
    with pytest.raises(StartupError, match=f"--kv-cache-dtype {name} is for CPUs"):
        planner_for(device="cuda:0", model={"kv_cache_dtype": name})


def test_narrow_types_make_room(planner_for):
    wide = planner_for(memory={"limit_bytes": 4 * GIB}).plan()
    narrow = planner_for(
        memory={"limit_bytes": 4 * GIB}, model={"quantize": "int8", "kv_cache_dtype": "fp8_e5m2"}
    ).plan()
    assert narrow.rows["weights"] < 0.65 * wide.rows["weights"]
    assert pool_tokens(narrow) > 1.9 * pool_tokens(wide)


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8", "kv_cache_dtype": "fp8_e4m3fn"}])
def test_the_plan_counts_every_byte_that_a_shard_allocates(expert_model, options):
    sizes = []

    class CountingOps(CpuOps):
        def empty(self, shape, dtype):
            tensor = super().empty(shape, dtype)
            sizes.append(tensor.nbytes)
            return tensor

    settings = settings_for(expert_model)
    shard = Loaded(replace(settings, model=replace(settings.model, **options)), cpu.HostDevice(CountingOps(), "cpu"))
    shard.runner()
    rows = shard.planner.plan().rows
    assert sum(sizes) == rows["weights"] + rows[KV_ROW] + rows["workspace"]
