"""Flags and variables: what they become, and how bad ones are refused."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from lockstep.launcher import settings
from lockstep.launcher.cli import checks, manual
from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cli.options import UsageError, as_command, command_class, declarations
from lockstep.launcher.host.placement import Layout
from lockstep.launcher.hub.companions import Companions
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import AdapterSettings, ModelSettings
from tests.launcher.helpers import run, the_error

# Every flag of TGI 3.3's launcher, with a value that it takes.
TGI_FLAGS = {
    "model-id": "org/name", "revision": "main", "sharded": "true", "num-shard": "2", "quantize": "eetq",
    "speculate": "2", "dtype": "bfloat16", "kv-cache-dtype": "fp8_e5m2", "trust-remote-code": "true",
    "validation-workers": "3", "max-concurrent-requests": "7", "max-best-of": "3", "max-stop-sequences": "6",
    "max-top-n-tokens": "9", "max-client-batch-size": "8", "max-input-tokens": "10", "max-input-length": "10",
    "max-total-tokens": "20", "max-batch-prefill-tokens": "30", "max-batch-total-tokens": "40", "max-batch-size": "5",
    "waiting-served-ratio": "1.2", "max-waiting-tokens": "20", "cuda-graphs": "1,2", "cuda-memory-fraction": "0.5",
    "hostname": "::", "port": "80", "prometheus-port": "9000", "shard-uds-path": "/run/x", "master-addr": "head",
    "master-port": "29501", "huggingface-hub-cache": "/data", "weights-cache-override": "/weights",
    "disable-custom-kernels": "true", "disable-grammar-support": "true", "rope-scaling": "dynamic", "rope-factor": "2",
    "json-output": "true", "otlp-endpoint": "http://127.0.0.1:4317", "otlp-service-name": "x", "cors-allow-origin": "*",
    "api-key": "k", "watermark-gamma": "0.25", "watermark-delta": "3", "ngrok": "true", "ngrok-authtoken": "t",
    "ngrok-edge": "e", "tokenizer-config-path": "/t.json", "lora-adapters": "a,b", "usage-stats": "no-stack",
    "payload-limit": "1000", "enable-prefill-logprobs": "true", "graceful-termination-timeout": "5",
}  # fmt: skip
MODEL = ModelSettings(model_id="m", path="/m")


def read(**environ):
    return Flags.read({}, {"MODEL_ID": "m", **environ})


def test_help_lists_every_tgi_flag_in_groups():
    result = run("text-generation-launcher", "-h", env={"COLUMNS": 160, "NO_COLOR": 1, "TERM": "dumb"})
    text = re.sub(r"\x1b\[[0-9;]*m", "", result.stdout)
    assert result.returncode == 0
    assert set(re.findall(r"^\W --([a-z-]+)", text, re.MULTILINE)) >= {*TGI_FLAGS, "env", "version"}
    assert all(declared.group in text for _, declared, _ in declarations(Flags))


@pytest.mark.parametrize(("flag", "value"), TGI_FLAGS.items())
def test_each_tgi_flag_has_its_variable(flag, value):
    name = flag.replace("-", "_")
    from_variable, default = Flags.read({}, {name.upper(): value}), getattr(Flags(), name)
    assert from_variable.sources == {name: name.upper()}
    assert getattr(from_variable, name) != default


def test_the_command_line_wins_and_empty_variables_are_unset():
    flags = Flags.read({"port": "1"}, {"PORT": "2", "MAX_BEST_OF": "", "ENV": "production", "VERSION": "1.2"})
    assert (flags.port, flags.max_best_of, flags.env, flags.version) == (1, 2, False, False)


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b c --port 1",
        "--served-model-name a --served-model-name b c -p 1 m",
        "--served-model-name=a --served-model-name b c -- m",
    ],
)
def test_one_flag_takes_several_names(line):
    app, seen = typer.Typer(), {}
    app.command(cls=command_class(Flags))(as_command(Flags, seen.update))
    app(line.split(), standalone_mode=False)
    assert seen["model"] == "m"
    assert (
        Flags.read(seen, {}).served_model_name == ("a", "b", "c") == read(SERVED_MODEL_NAME="a,b c").served_model_name
    )


def test_variables_that_other_software_sets():
    assert read(RECORD="1").record is None
    assert read(PROMETHEUS_PORT="tcp://10.0.0.7:9090").prometheus_port is None
    sagemaker = Flags.read({}, {"HF_MODEL_ID": "a/b", "HF_MODEL_QUANTIZE": "fp8", "SM_NUM_GPUS": "4"})
    assert (sagemaker.model_id, sagemaker.quantize, sagemaker.num_shard) == ("a/b", "fp8", 4)
    assert read(HF_TOKEN="b", HF_API_TOKEN="a", HUGGING_FACE_HUB_TOKEN="c").hf_token == "a"


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), ("79.15 GiB", int(79.15 * 2**30)), ("80GB", 80 * 10**9), ("512Mi", 512 << 20)]
)
def test_sizes(text, size):
    assert read(MEMORY_LIMIT=text).memory_limit == size


@pytest.mark.parametrize("text", ["80GiB", "A100-80GB", "NVIDIA A100 80GB", "a100_80gb"])
def test_a_gpu_by_its_size_or_name(text):
    assert read(DEVICE_MEMORY=text).device_memory == 80 << 30


def test_flags_become_settings(small_model):
    flags = read(
        QUANTIZE="eetq",
        KV_CACHE_DTYPE="fp8",
        ROPE_FACTOR="2",
        CONFIG_OVERRIDE='rope_theta=1e6; hidden_act=silu; x={"a": [1, 2]}',
        MAX_INPUT_LENGTH="9",
        PREFIX_CACHING="0",
        CUDA_GRAPHS="0",
        CORS_ALLOW_ORIGIN="http://a, http://b",
        DISABLE_GRAMMAR_SUPPORT="TRUE",
    )
    model = settings.model_settings(flags, replace(MODEL, path=str(small_model)))
    assert (model.quantize, model.kv_cache_dtype, flags.cuda_graphs) == ("int8", "fp8_e4m3fn", ())
    assert model.config_overrides == {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rope_theta": 1e6,
        "hidden_act": "silu",
        "x": {"a": [1, 2]},
    }
    router = settings.router_settings(flags, model, Companions(None, AdapterSettings()), Layout("cpu", 1, 1, 1), "id")
    assert (router.limits.max_input_tokens, router.prefix_caching, router.grammar_support) == (9, False, False)
    assert router.cors_allow_origin == ("http://a", "http://b")


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PORT", "65536"),
        ("PORT", "８０"),
        ("NUM_SHARD", "0"),
        ("MAX_TOTAL_TOKENS", "1.5"),
        ("CUDA_MEMORY_FRACTION", "nan"),
        ("CUDA_GRAPHS", "1,,2"),
        ("MEMORY_LIMIT", "-1GiB"),
        ("DTYPE", "float8"),
        ("JSON_OUTPUT", "maybe"),
        ("CONFIG_OVERRIDE", "rope_theta"),
        ("CONFIG_OVERRIDE", "rope_scaling={"),
        ("STEP_TIMEOUT", "inf"),
        ("WATERMARK_DELTA", "1e39"),
        ("WATERMARK_DELTA", "-1e39"),
        ("ROPE_FACTOR", "1e39"),
        ("ROPE_FACTOR", "1e-50"),
        ("MEMORY_LIMIT", "999999999TiB"),
        ("DEVICE_MEMORY", "A100"),
        ("SERVED_MODEL_NAME", "a\x1b"),
    ],
)
def test_a_bad_value_names_its_source(variable, text):
    with pytest.raises(UsageError, match=f"^{variable} is .*; it must be "):
        read(**{variable: text})


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"DRAFT_MODEL": "a"}, "--draft-model needs --speculate"),
        ({"UPDATE_DIR": "/no/such"}, "/no/such is not a folder"),
        ({"RECORD_MAX_SIZE": "1GiB"}, "needs --record"),
        ({"RECORD_DIR": "r", "RECORD_MAX_SIZE": "100"}, "at least 1MiB"),
        ({"NGROK": "true"}, "NGROK is refused"),
        ({"QUANTIZE": "exl2"}, "exl2 is not supported yet"),
        ({"MAX_INPUT_TOKENS": "5", "MAX_INPUT_LENGTH": "5"}, "only one"),
        ({"MAX_INPUT_TOKENS": "64", "MAX_TOTAL_TOKENS": "64"}, "64 must be below --max-total-tokens 64"),
        ({"MAX_TOTAL_TOKENS": "65", "MAX_BATCH_TOTAL_TOKENS": "64"}, "65 must be at most"),
        ({"MAX_BATCH_PREFILL_TOKENS": "65", "MAX_BATCH_TOTAL_TOKENS": "64"}, "prefill-tokens 65 must be at most"),
        ({"PREFILL_CHUNKING": "0", "MAX_INPUT_TOKENS": "9", "MAX_BATCH_PREFILL_TOKENS": "8"}, "PREFILL_CHUNKING"),
        ({"GRPC_PORT": "3000"}, "--port and --grpc-port are both 3000"),
        ({"NODE_RANK": "1"}, "below --nnodes"),
        ({"TOKENIZER_CONFIG_PATH": "/no/such.json"}, "/no/such.json is not a file"),
    ],
)
def test_refusals(environ, message):
    with pytest.raises(StartupError, match=message):
        checks.check_flags(read(**environ))


def test_what_cannot_matter_warns_once(caplog):
    ignored = {"ATTENTION": "paged", "TGI_WIGGLE_ROOM": "0.9", "USE_FLASH_ATTENTION": "false", "NGROK_AUTHTOKEN": "s3"}
    flags = read(**ignored, MAX_WAITING_TOKENS="0", MASTER_PORT="1", NGROK="false", DISABLE_CUSTOM_KERNELS="false")
    with caplog.at_level(logging.WARNING):
        checks.check_flags(flags)
        checks.warn_of_unused(flags, "cpu")
    assert sorted(message.split()[0] for message in caplog.messages) == sorted(
        [*ignored, "MAX_WAITING_TOKENS", "MASTER_PORT"]
    )
    assert "s3" not in caplog.text + repr(flags)


def test_medusa_heads_are_refused():
    with pytest.raises(StartupError, match="Medusa heads, which are not supported yet"):
        checks.check_config(read(), {"medusa_num_heads": 2, "base_model_name_or_path": "a/b"}, 1)


@pytest.mark.parametrize(
    ("variable", "hostname"), [("3f2367249b02", "127.0.0.1"), ("login.example", "127.0.0.1"), ("0.0.0.0", "0.0.0.0")]
)
def test_a_machines_own_name_in_hostname_asks_for_nothing(variable, hostname):
    assert read(HOSTNAME=variable).hostname == hostname


def test_keys_may_be_repeated_and_end_in_a_newline():
    assert Flags.read({"api_key": ["a,b\n", "c"]}, {}).api_key == ("a,b", "c")
    assert read(API_KEY="a,b\r\nc\n").api_key == ("a,b", "c")


@pytest.mark.parametrize("key", ["", "\n", " "])
def test_an_empty_key_is_refused(key):
    result = run("lockstep", "serve", "m", env={"API_KEY": key})
    assert result.returncode == 2 and "empty" in the_error(result.stdout)


def test_remote_code_is_refused_where_the_flag_would_matter():
    flags = read(TRUST_REMOTE_CODE="true")
    checks.check_config(flags, {}, 1)
    with pytest.raises(StartupError, match="remote code is not supported"):
        checks.check_config(flags, {"auto_map": {"AutoModel": "modeling.Model"}}, 1)


def test_the_manual_is_current():
    page = (Path(__file__).parents[3] / "docs/usage.md").read_text()
    assert page == manual.updated(page), "run: python -m lockstep.launcher.cli.manual docs/usage.md"
