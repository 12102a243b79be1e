"""The commands as real processes: what a launch line does, and how a bad one ends."""

import json
import re
from pathlib import Path

import pytest

from tests.launcher.helpers import answer, failure, light_server, listening, port_of, run, the_error
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.server import Server


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["text-generation-launcher"], 2, "no model was named"),
        (["text-generation-launcher", "--model-id", "m", "--max-tokens", "5"], 2, "--max-tokens"),
        (["lockstep", "serve", "m", "-p", "http"], 2, "--port is 'http'; it must be a whole number"),
        (["lockstep", "serve", "m", "--quantize", "int3"], 2, "one of fp8, int8, int4, eetq, awq"),
        (["text-generation-launcher", "m", "--tensor-parallel-size=2"], 2, "flag for that is --num-shard"),
        (["lockstep", "serve", "m", "--enable-auto-tool-choice"], 2, "leave it out: tool calls are always parsed"),
        (["lockstep", "serve", "m", "--chat-template", "no.jinja"], 1, "cannot read no.jinja"),
        (["lockstep", "serve", "./no/such/folder"], 1, "neither a folder nor a hub id"),
        (["text-generation-server", "serve", "m", "--sharded"], 1, "--grpc-uds"),
        (["text-generation-server", "download-weights", "m", "--merge-lora"], 1, "LoRA"),
    ],
)
def test_a_bad_command_is_one_line(arguments, status, message):
    result = run(*arguments, env={"MODEL_ID": None})
    assert result.returncode == status
    assert message in the_error(result.stdout)


def test_too_many_shards_are_refused_before_any_loads(small_model):
    server = light_server(small_model, "--num-shard", 5)
    assert "4 query heads, too few for 5 shards" in failure(server)
    assert "Starting Webserver" not in server.log()


def test_an_unknown_architecture_is_one_line_however_many_shards_say_so(tmp_path):
    edit_config(write_checkpoint(tmp_path, vocab_size=300), model_type="mamba", architectures=["MambaForCausalLM"])
    assert "has Mamba layers" in failure(light_server(tmp_path, "--num-shard", 2))


def test_a_typical_tgi_launch_line_serves(small_model):
    line = (
        "--quantize fp8 --speculate 6 --max-input-tokens 7000 --max-total-tokens 7999 --max-batch-prefill-tokens 8000 "
        "--waiting-served-ratio 0.3 --max-waiting-tokens 20 --cuda-memory-fraction 0.85 --usage-stats on"
    )
    server = Server(small_model, env={"HOSTNAME": "3f2367249b02", "MODEL_ID": small_model, "PORT": 0, "DEVICE": "cpu"})
    server.command[1:] = line.split()
    with server:
        assert listening(server.pids()) == {("127.0.0.1", port_of(server))}
        assert answer(server)
        info = server.get("/info").json()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (7000, 7999)
    log = server.log()
    for word in ("--waiting-served-ratio is", "--max-waiting-tokens is", "--usage-stats is"):
        assert log.count(word) == 1
    # Scripts written for TGI wait for these, and give up on any ERROR.
    landmarks = ["Successfully downloaded weights", "Shard ready in", "Warming up model", "Connected"]
    assert sorted(landmarks, key=log.index) == landmarks
    assert "Starting Webserver" in log and "ERROR" not in log


def test_secrets_stay_out_of_logs_and_children_and_json_logs_are_json(small_model):
    secrets = {"API_KEY": "hunter2-api", "HF_TOKEN": "hunter2-hub", "LOCKSTEP_SECRET": "hunter2-nodes"}
    with light_server(small_model, "--env", "--json-output", env={**secrets, "LOG_LEVEL": "debug"}) as server:
        assert server.post("/generate", {"inputs": "a"}).status_code == 401
        for pid in server.pids()[1:]:
            assert (
                b"hunter2" not in Path(f"/proc/{pid}/cmdline").read_bytes() + Path(f"/proc/{pid}/environ").read_bytes()
            )
    assert "hunter2" not in server.log()
    assert any("API_KEY=(hidden)" in json.loads(line)["message"] for line in server.log().splitlines())
    assert all(json.loads(line)["level"] for line in server.log().splitlines())


def test_plan_needs_only_a_config_and_no_card(tmp_path):
    llama_70b = {
        "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(llama_70b))
    flags = ("lockstep", "plan", "--model-id", tmp_path, "--device-memory", "80GiB", "--max-total-tokens", 8000)
    fits, too_small = run(*flags, "--num-shard", 2), run(*flags, "--device-memory", "80GB")
    assert fits.returncode == 0, fits.stdout
    assert re.search(r"weights +65\.\d+ GiB", fits.stdout) and "each GPU" in fits.stdout
    assert too_small.returncode == 1 and "--num-shard" in the_error(too_small.stdout)
    assert "sold as 80GB" in too_small.stdout and "sold as" not in fits.stdout
