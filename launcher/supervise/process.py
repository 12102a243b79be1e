"""Starting child processes. This is imported before the first shard can start, so it imports little."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from lockstep.proto.runtime.lifetime import die_with_launcher

_STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
_SECRETS = {"API_KEY", "LOCKSTEP_SECRET", "NGROK_AUTHTOKEN", "HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"}

# Our kernels have their own pool. Other libraries would each start a thread a core, and spin on the cores we pin.
_QUIET_POOLS = {
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",
    "OMP_PROC_BIND": "false",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "GRPC_VERBOSITY": "ERROR",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # spares a scan of every installed package for devices that we do not use
}


def stop_signals() -> list[signal.Signals]:
    """The signals that ask for a clean stop. Under `nohup`, SIGHUP is not one."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return sorted(_STOP_SIGNALS - {signal.SIGHUP} if under_nohup else _STOP_SIGNALS)


class Process:
    """`python -m module` in a session of its own, with the control channel as its stdin.

    The kernel ties a child's life to the thread that started it, so only the main thread may make one.
    systemd, Slurm and a closing terminal may signal every process of a job at once. It is for the launcher to order the
    stop, since the router cannot drain without its shards, so a child blocks each stop signal unless it `heeds` it.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        pass_fds: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
        heeds: Collection[signal.Signals] = (),
    ) -> None:
        def prepare() -> None:
            die_with_launcher()  # the child repeats this, but could be stopped before it gets there
            signal.pthread_sigmask(signal.SIG_SETMASK, _STOP_SIGNALS.difference(heeds))

        inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        self.connection, theirs = socket.socketpair()
        with theirs:
            self.popen = subprocess.Popen(
                # -P: a `tokenizers.py` or a `kernels` folder in the current directory must not be imported.
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=theirs.fileno(),
                stdout=stdout,
                pass_fds=pass_fds,
                env={**_DEFAULTS, **inherited, **_QUIET_POOLS, **(env or {})},
                start_new_session=True,
                preexec_fn=prepare,
            )

    def kill(self) -> None:
        """Ends the child and whatever it has started, such as a compiler."""
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)


class Spawner(AbstractContextManager["Spawner"]):
    """Starts shards. The first may be started ahead of need: it imports, then waits for its settings."""

    def __init__(self) -> None:
        self._first: Process | None = None

    def __exit__(self, *_: object) -> None:
        self.discard_first_shard()

    def start_first_shard(self) -> None:
        self._first = self.shard(0, 0)

    def discard_first_shard(self) -> None:
        if self._first:
            self._first.kill()
            self._first.popen.wait()
            self._first.connection.close()
            self._first = None

    def shard(self, replica: int, rank: int, pass_fds: Sequence[int] = ()) -> Process:
        if self._first and (replica, rank) == (0, 0) and not pass_fds:
            process, self._first = self._first, None
            return process
        if (replica, rank) == (0, 0):
            self.discard_first_shard()  # it was started without the descriptor
        return Process("lockstep.shard", f"replica={replica}", f"rank={rank}", pass_fds=pass_fds)
