"""Output that nobody reads costs log lines and nothing else."""

import fcntl
import json
import os
import re
import subprocess
import sys

import pytest
import requests

from tests.launcher.helpers import instances, light_server
from tests.support.server import TIMEOUT_S, wait_until

FLOOD = """
import logging, sys
from lockstep.proto import settings
from lockstep.proto.runtime import logs
logs.configure(settings.LogSettings(json=True), "router")
for number in range(5000):
    logging.getLogger("lockstep").info("%d %s", number, "x" * 500)
print(logs.dropped_lines(), file=sys.stderr, flush=True)
sys.stdin.read()
"""


def flood():
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-P", "-c", FLOOD], stdin=pipe, stdout=pipe, stderr=pipe)


def test_every_line_is_written_whole_and_in_order_or_counted():
    with flood() as process:
        dropped = int(process.stderr.readline())
        kept = [json.loads(process.stdout.readline())["message"] for _ in range(5000 - dropped)]
        gap = json.loads(process.stdout.readline())["message"]
    assert dropped > 0 and [int(line.split()[0]) for line in kept] == list(range(5000 - dropped))
    assert gap.startswith(f"{dropped} log lines were dropped")


def test_a_process_exits_although_its_lines_are_never_read():
    with flood() as process:
        process.stdin.close()
        assert process.wait(TIMEOUT_S) == 0


LOGS_LAST = """
import logging
from lockstep.proto import settings
from lockstep.proto.runtime import logs
logs.configure(settings.LogSettings(), "launcher")
class Leftover:
    def __del__(self, warn=logging.getLogger("asyncio").warning, flush=logs.flush):
        warn("last words")
        flush()
cycle = Leftover()
cycle.itself = cycle
del cycle
"""


@pytest.mark.parametrize("before", ["", "logging.warning('first')"])
def test_a_line_from_a_finalizer_at_exit_is_written_and_holds_nothing_up(before):
    script = "import gc; gc.set_threshold(10**9)" + LOGS_LAST + before
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and done.stdout.endswith("last words\n")


def test_a_launch_whose_output_is_a_full_pipe_starts_serves_counts_and_stops(tiny_model):
    reader, writer = os.pipe()
    os.write(writer, b"x" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    server = light_server(tiny_model)
    with subprocess.Popen(server.command, stdout=writer, stderr=writer) as launcher, requests.Session() as client:
        try:
            url = wait_until(lambda: instances().get(launcher.pid, {}).get("url"), "the server")

            def lines_are_dropped():
                for _ in range(500):
                    assert client.post(f"{url}/generate", json={}, timeout=TIMEOUT_S).status_code == 422
                metrics = client.get(f"{url}/metrics", timeout=TIMEOUT_S).text
                return float(re.search(r"^lockstep_dropped_log_lines_total (\S+)", metrics, re.MULTILINE)[1])

            wait_until(lines_are_dropped, "the queue to fill")
            body = {"inputs": "Hello", "parameters": {"max_new_tokens": 2}}
            assert client.post(f"{url}/generate", json=body, timeout=TIMEOUT_S).ok
            launcher.terminate()
            assert launcher.wait(TIMEOUT_S) == 0
        finally:
            launcher.kill()
            os.close(reader)
            os.close(writer)
