from importlib.metadata import version

import pytest

from benchmarks.shapes import DEEPSEEK_V3_SAMPLE, LLAMA_8B, LLAMA_70B, MAMBA_1B, MIXTRAL, QWEN3_5, QWEN4_MOE_SAMPLE
from tests.support.workers import worker

BLOCK_SCALES = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LAUNCHES = {
    "Llama 3.1 8B": {"config": LLAMA_8B},
    "Llama 3.1 70B, fp8, 8 shards": {
        "config": LLAMA_70B,
        "world_size": 8,
        "quantize": "fp8",
        "kv_cache_dtype": "fp8_e4m3fn",
    },
    "Mixtral, heads of 64, 2 shards": {"config": {**MIXTRAL, "head_dim": 64}, "world_size": 2},
    "Mixtral, int8, 2 shards": {"config": MIXTRAL, "world_size": 2, "quantize": "int8"},
    "Qwen3 8B, block fp8, float16": {
        "config": {**LLAMA_8B, "model_type": "qwen3", "quantization_config": BLOCK_SCALES},
        "dtype": "float16",
        "kv_cache_dtype": "fp8_e5m2",
    },
}
LAUNCHES["Heads of 256, small scale blocks"] = {
    "config": {**LLAMA_8B, "head_dim": 256, "quantization_config": {**BLOCK_SCALES, "weight_block_size": [32, 32]}}
}
LAUNCHES["Qwen3.5, int4, adapters"] = {
    "config": {**QWEN3_5, "layer_types": ["linear_attention", "full_attention"]},
    "quantize": "int4",
    "lora": True,
    "step_tokens": 256,
}
LAUNCHES["Mixtral, NVFP4"] = {
    "config": {**MIXTRAL, "quantization_config": {"quant_algo": "NVFP4", "ignore": ["lm_head"]}}
}
LAUNCHES |= {  # short steps, since the others have compiled the matmul's larger tiles
    "DeepSeek-V3": {"config": {**DEEPSEEK_V3_SAMPLE, "first_k_dense_replace": 2}, "step_tokens": 16},
    "Granite 4 H": {"config": {**MAMBA_1B, "layer_types": ["mamba", "attention"]}, "step_tokens": 16},
    "Qwen4": {"config": QWEN4_MOE_SAMPLE, "step_tokens": 16},
}
# Only sm_90 can race on a wgmma's registers, so it takes every launch. Blackwell is refused with Triton 3.6.
CHOSEN = {80: (0, 1, 3), 89: (1, 2, 4, 5, 6, 7, 8, 9, 10), 90: range(len(LAUNCHES)), 100: (0, 3), 120: (0, 1)}
TARGETS = [
    (list(LAUNCHES)[index], architecture)
    for architecture, indices in CHOSEN.items()
    for index in indices
    if architecture < 100 or not version("triton").startswith("3.6.")
]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", TARGETS, ids=lambda target: f"{target[0]}, sm_{target[1]}")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if lines := [text for report in reports for name, text in report.user_properties if name == "spills"]:
        terminalreporter.section("registers spilled, in bytes a thread")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="session", autouse=True)
def compilations(request, compile_cache):
    """Started with the first test here, so that the compiler has one core while the interpreter has the other."""
    wanted = {
        item.callspec.params["target"]
        for item in request.session.items
        if item.path.name == "test_targets.py" and "target" in item.fixturenames
    }
    if not wanted:
        yield {}
        return
    with worker() as submit:
        yield {
            (launch, architecture): submit(
                "tests.support.cross_compile:compile_model", architecture, compile_cache, **LAUNCHES[launch]
            )
            for launch, architecture in TARGETS
            if (launch, architecture) in wanted
        }
