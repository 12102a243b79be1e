"""A real launch on a free loopback port, for as long as a measurement takes."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import psutil

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Launch:
    url: str
    pid: int

    def post(self, path: str, body: dict[str, Any]) -> Any:
        request = Request(self.url + path, json.dumps(body).encode(), {"content-type": "application/json"})
        with urlopen(request) as response:
            return json.load(response)

    def processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self.pid)
        return [launcher, *launcher.children(recursive=True)]


@contextmanager
def serve(model_id: str, flags: Sequence[str] = ()) -> Iterator[Launch]:
    launcher = Path(sys.executable).with_name("text-generation-launcher")
    command = [str(launcher), "--model-id", model_id, "--hostname", "127.0.0.1", "--port", "0", *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        assert process.stdout
        log = []
        for line in process.stdout:
            log.append(line)
            if connected := re.search(r"Connected.*(http://[\d.:]+)", line):
                break
        else:
            sys.exit("".join(log))
        threading.Thread(target=process.stdout.read, daemon=True).start()  # or the log would fill its pipe
        yield Launch(connected[1], process.pid)
    finally:
        process.terminate()
        process.wait()
