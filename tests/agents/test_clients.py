"""Codex CLI and Anthropic's agent CLI, at their default settings, through a tool round trip and a second turn.

`make test-agents` installs them, and runs this file in a network namespace that has only loopback.
"""

import json
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.scripted import write_scripted
from tests.support.server import TIMEOUT_S, Server, wait_until

pytestmark = pytest.mark.agents

CLIENTS = Path(__file__).parents[2] / "build" / "agents"
NOTE, ANSWER = "The key is under the mat.", "I have read it."
# The model makes its call until the history has a result, and from then on it answers.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}{% for each in messages %}<|im_start|>{{ each.role }}
{{ each.content }}{% for call in each.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if messages | selectattr("role", "eq", "tool") | list %}<answer>{% else %}<call>{% endif %}{% endif %}"""
# A token is about a byte here, so the context must be long, and attention cheap.
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
CODEX_CONFIG = """\
model_provider = "lockstep"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[model_providers.lockstep]
name = "Lockstep"
base_url = "{url}/v1"
env_key = "LOCKSTEP_API_KEY"
"""


@contextmanager
def calling(folder, name, arguments):
    """The grammar spells out what alone can follow the name, and `arguments` are the rest of the call from there."""
    cued = [["<call>", "<tool_call>", '\n{"name": "', name], ["<answer>", ANSWER]]
    pieces = [arguments + "}}\n", "</tool_call>"]
    model = write_scripted(folder / "model", pieces, TEMPLATE, cued, max_position_embeddings=1 << 17, **SHAPE)
    with Server(model, "--threads", 1, "--json-output", "--max-total-tokens", 1 << 17) as server:
        yield server


@pytest.fixture
def run(tmp_path):
    """Runs a client with an empty home and none of this machine's variables, and gives its events."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the clients run only under `make test-agents`"
    (tmp_path / "home").mkdir()
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "note.txt").write_text(NOTE)

    def run(program, *arguments, **variables):
        done = subprocess.run(
            [CLIENTS / program, *arguments],
            env={"HOME": tmp_path / "home", "TMPDIR": tmp_path, "PATH": "/usr/bin:/bin", **variables},
            cwd=tmp_path / "project",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def check_requests(server, client):
    """The call, the answer to its result, and the second turn. None was refused, and each reused the one before."""
    wait_until(lambda: server.log().count('"Success"') >= 3, "the request log")
    lines = [json.loads(line) for line in server.log().splitlines()]
    records = [{**line, **line.get("fields", {})} for line in lines]
    assert not [each for each in records if each.get("err")]
    call, answer, second = (each for each in records if each["message"] == "Success")
    for name, earlier, later in (("the tool's result", call, answer), ("the second turn", answer, second)):
        cached, repeated = later["cached_tokens"], earlier["prompt_tokens"]
        print(f"\n{client}, {name}: {cached:,} of {repeated:,} repeated tokens were cached")
        assert cached > 0.85 * repeated


def test_codex(tmp_path, run):
    script = 'text((await tools.exec_command({cmd: "cat note.txt"})).output)'
    with calling(tmp_path, "exec", f" {json.dumps(script)}") as server:
        (tmp_path / "home" / ".codex").mkdir()
        (tmp_path / "home" / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))

        def turn(*words):
            options = ("exec", "--json", "--skip-git-repo-check")
            events = run("codex_cli_bin/bin/codex", *options, *words, LOCKSTEP_API_KEY="dummy")
            return [event["item"] for event in events if event["type"] == "item.completed"]

        *steps, answer = turn("Read note.txt.")
        assert ([step.get("aggregated_output") for step in steps], answer["text"]) == ([NOTE], ANSWER), steps
        assert turn("resume", "--last", "Thanks.")[-1]["text"] == ANSWER
        check_requests(server, "Codex CLI")


def test_claude_code(tmp_path, run):
    with calling(tmp_path, "Bash", 'command": "cat note.txt"') as server:

        def turn(*words):
            return run(
                "claude_agent_sdk/_bundled/claude",
                *("--print", "--verbose", "--output-format", "stream-json", *words),
                ANTHROPIC_BASE_URL=server.url,
                ANTHROPIC_API_KEY="dummy",
                CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
                DISABLE_TELEMETRY="1",
            )

        events = turn("Read note.txt.")
        [[result]] = (event["message"]["content"] for event in events if event["type"] == "user")
        assert (result["content"], events[-1]["result"]) == (NOTE, ANSWER)
        assert turn("--continue", "Thanks.")[-1]["result"] == ANSWER
        check_requests(server, "Claude Code")
