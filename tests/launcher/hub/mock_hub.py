"""The part of the Hugging Face hub that a download uses, on loopback, with faults to order."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import TIMEOUT_S

_WEIGHTS = (".safetensors", ".gguf")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}  # id -> {file name: bytes}
        self.tokens = {}  # id -> the token that a gated model needs
        self.claimed_size = None  # of every weights file, in answers to HEAD
        self.failures = 0  # of the next requests, with a 503
        self.is_down = False
        self.cut_once = set()  # files whose next transfer ends half way
        self.flowing = threading.Event()  # while it is clear, transfers of weights stall half way
        self.flowing.set()
        self.requests = []
        self.transfers = Counter()
        self.ranged = Counter()  # those of the transfers that asked for a range

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def env(self, home):
        """For a process that is to know only this hub, and a cache under `home`."""
        unset = (
            "HF_HUB_CACHE",
            "HUGGINGFACE_HUB_CACHE",
            "HF_HUB_OFFLINE",
            "TRANSFORMERS_OFFLINE",
            "HF_TOKEN",
            "HF_API_TOKEN",
        )
        patient = dict.fromkeys(("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"), TIMEOUT_S)
        return {**dict.fromkeys(unset), **patient, "HF_ENDPOINT": self.url, "HF_HOME": home, "no_proxy": "127.0.0.1"}

    def publish(self, model_id, folder):
        self.models[model_id] = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }

    def commit(self, model_id):
        return hashlib.sha1(b"".join(self.models[model_id].values())).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        found = re.fullmatch(r"/api/models/(.+)/(?:revision|tree)/([^/]+)()", path) or re.fullmatch(
            r"/(.+)/resolve/(\w+)/(.+)", path
        )
        model_id, revision, name = found.groups() if found else (None, None, None)
        if hub.is_down or hub.failures:
            hub.failures = max(hub.failures - 1, 0)
            self._refuse(503, "Down")
        elif model_id not in hub.models:
            self._refuse(401, "RepoNotFound")
        elif revision not in ("main", hub.commit(model_id)):
            self._refuse(404, "RevisionNotFound")
        elif not name:
            self._list(model_id, "/tree/" in path)
        elif model_id in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[model_id]}":
            self._refuse(403, "GatedRepo")
        else:
            self._transfer(model_id, name)

    def _begin(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def _refuse(self, status, code):
        self._begin(status, 0, X_Error_Code=code)

    def _list(self, model_id, as_tree):
        hub = self.server
        files = [
            {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in hub.models[model_id].items()
        ]
        info = {"id": model_id, "sha": hub.commit(model_id), "pipeline_tag": "text-generation", "siblings": files}
        listing = files if as_tree else info
        self._begin(200, len(body := json.dumps(listing).encode()))
        self.wfile.write(body)

    def _transfer(self, model_id, name):
        hub = self.server
        data = hub.models[model_id][name]
        start = int(re.match(r"bytes=(\d+)", self.headers["Range"] or "bytes=0")[1])
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        size = (name.endswith(_WEIGHTS) and hub.claimed_size) or len(data) - start
        self._begin(206 if start else 200, size, ETag=etag, X_Repo_Commit=hub.commit(model_id))
        if self.command == "HEAD":
            return
        hub.transfers[name] += 1
        hub.ranged[name] += "Range" in self.headers
        half = (start + len(data)) // 2
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data[start:half])
            if name in hub.cut_once:
                hub.cut_once.remove(name)
                return
            if name.endswith(_WEIGHTS):
                hub.flowing.wait(TIMEOUT_S)
            self.wfile.write(data[half:])
