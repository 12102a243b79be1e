import pytest

from benchmarks.gpu_check.shapes import LLAMA_8B, LLAMA_70B, MIXTRAL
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
    "Mixtral, 2 shards": {"config": MIXTRAL, "world_size": 2},
    "Mixtral, int8, 2 shards": {"config": MIXTRAL, "world_size": 2, "quantize": "int8"},
    "Qwen3 8B, block fp8, float16": {
        "config": {**LLAMA_8B, "model_type": "qwen3", "quantization_config": BLOCK_SCALES},
        "dtype": "float16",
        "kv_cache_dtype": "fp8_e5m2",
    },
}
TARGETS = [(launch, architecture) for architecture in (80, 89, 90) for launch in LAUNCHES]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", TARGETS, ids=lambda target: f"{target[0]}, sm_{target[1]}")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if lines := [text for report in reports for name, text in report.user_properties if name == "spills"]:
        terminalreporter.section("registers spilled, in bytes a thread")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(scope="session", autouse=True)
def compilations(request, tmp_path_factory):
    """Started with the first test here, so that the compiler has one core while the interpreter has the other."""
    wanted = {
        item.callspec.params["target"]
        for item in request.session.items
        if item.path.name == "test_targets.py" and "target" in item.fixturenames
    }
    if not wanted:
        yield {}
        return
    compile_cache = tmp_path_factory.mktemp("triton")
    with worker() as submit:
        yield {
            (launch, architecture): submit(
                "tests.support.cross_compile:compile_model", architecture, compile_cache, **LAUNCHES[launch]
            )
            for launch, architecture in TARGETS
            if (launch, architecture) in wanted
        }
