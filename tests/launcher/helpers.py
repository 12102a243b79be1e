import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.server import LAUNCHER, TIMEOUT_S, Server, is_running, wait_until

LIGHT = ("--threads", 1, "--max-batch-total-tokens", 65536)


def light_server(model, *flags, **options):
    return Server(model, *LIGHT, *flags, **options)


@contextlib.contextmanager
def started(*servers):
    """Starts them all at once without waiting for any, and leaves none behind."""
    try:
        yield [server.start() for server in servers]
    finally:
        for server in servers:
            server.kill()


def command(name, *arguments):
    return [str(word) for word in (LAUNCHER.with_name(name), *arguments)]


def run(name, *arguments, env=None, prefix=()):
    environment = {key: str(value) for key, value in {**os.environ, **(env or {})}.items() if value is not None}
    return subprocess.run(
        [*prefix, *command(name, *arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_S,
    )


def the_error(log):
    """The one line that says why a command failed."""
    assert "Traceback" not in log, log
    errors = [line for line in log.splitlines() if " ERROR launcher" in line or line.startswith("Error:")]
    assert len(errors) == 1, log
    return errors[0]


def failure(server):
    with started(server):
        assert server.wait() == 1, server.log()
    assert "Connected" not in server.log()
    return the_error(server.log())


def answer(server, prompt="The launcher"):
    details = server.generate(prompt, max_new_tokens=12, do_sample=True, seed=5)["details"]
    return [(token["id"], token["logprob"]) for token in details["tokens"]]


def endless_stream(server):
    """A stream that has begun and will take minutes to end."""
    frames = server.stream("On and on", max_new_tokens=60000)
    assert "token" in next(frames)
    return frames


def assert_all_end(pids):
    wait_until(lambda: not any(map(is_running, pids)), "every process to end")


def listening(pids):
    """The TCP and UDP addresses at which these processes accept anything."""
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections("inet")]
    return {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in sockets if not each.raddr}


def port_of(server):
    return int(server.url.rpartition(":")[2])


def instances():
    """What `lockstep ps` lists, by the launcher's pid."""
    return {record["pid"]: record for record in json.loads(run("lockstep", "ps", "--json").stdout)}


def with_mounts(script, *namespaces):
    """A command prefix that first runs these commands, in a mount namespace of its own and any others named."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *user, *namespaces, "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make a mount namespace here: {error}")
    return prefix


def hold_while_loading(server, count):
    """Stops the last shard, which has over a second of importing ahead of it when it appears."""
    shards = wait_until(lambda: len(pids := server.shard_pids()) == count and pids, "the shards")
    os.kill(shards[-1], signal.SIGSTOP)
    return shards[-1]
