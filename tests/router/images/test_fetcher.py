"""URLs are fetched from listed hosts alone. Every host here is a mock on loopback."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from lockstep.launcher.cli.values import IMAGE_HOST
from lockstep.router.errors import InvalidRequest
from lockstep.router.images import fetcher
from tests.router.images.files import job_of, picture, pixels_of, saved, sent


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.cookies += self.headers.get_all("Cookie", [])
        path, _, query = self.path.partition("?")
        if path == "/silent":
            self.rfile.read(1)
            return
        target = {"/to": unquote(query), "/loop": "/loop"}.get(path)
        self.send_response(302 if target else 404 if path == "/missing" else 200)
        self.send_header(*(("Location", target) if target else ("Set-Cookie", "a=b")))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(bytes(3_000_000) if path == "/large" else self.server.file)

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host, self.file, self.connections, self.cookies = f"127.0.0.1:{self.server_port}", saved(picture()), 0, []
        self.url = f"http://{self.host}"

    def verify_request(self, *_):
        self.connections += 1
        return True


@contextlib.contextmanager
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def listed():
    with mock() as server:
        yield server


@pytest.fixture
def unlisted():
    with mock() as server:
        yield server
    assert server.connections == 0


def test_by_default_nothing_is_fetched(rig, unlisted):
    with pytest.raises(InvalidRequest, match=f"`part` is a URL at {unlisted.host}, which .*--allowed-image-host"):
        pixels_of(rig, f"{unlisted.url}/a.png")


def test_a_listed_host_is_fetched_afresh_each_time(new_rig, listed):
    rig = new_rig(hosts=(listed.host,))
    assert pixels_of(rig, f"{listed.url}/a.png") == pixels_of(rig, picture())
    listed.file = saved(picture(name="replaced"))
    assert pixels_of(rig, f"{listed.url}/a.png") == pixels_of(rig, listed.file)
    assert pixels_of(rig, f"{listed.url}/to?/a.png") == pixels_of(rig, listed.file)
    assert not listed.cookies and rig.budget.held_bytes == 0


def test_no_way_leads_to_an_unlisted_host(new_rig, listed, unlisted, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", unlisted.url)
    rig = new_rig(hosts=(listed.host, "127.0.0.1"))
    with pytest.raises(InvalidRequest, match="`second` is a URL"):
        job_of(rig, sent(listed.url), sent(unlisted.url, "second"))
    assert listed.connections == 0
    for url in (
        f"{listed.url}/to?{unlisted.url}",
        f"{listed.url}/to?//{unlisted.host}",
        f"http://{listed.host}@{unlisted.host}/",
        f"{unlisted.url}/#@{listed.host}",
    ):
        with pytest.raises(InvalidRequest, match=f"a URL at {unlisted.host}"):
            pixels_of(rig, url)


def test_a_failure_names_its_cause_and_not_the_url(new_rig, listed, tmp_path, monkeypatch):
    (file := tmp_path / "a.png").write_bytes(listed.file)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rig = new_rig(hosts=(listed.host, nobody := f"127.0.0.1:{closed.getsockname()[1]}"))
        for url, cause in {
            f"{listed.url}/missing?secret": "the status is 404",
            f"{listed.url}/loop?secret": "redirected more than 5 times",
            f"{listed.url}/large?secret": "larger than --payload-limit",
            f"{listed.url}/to?{file.as_uri()}": "redirected to neither",
            f"http://{nobody}/secret": "no connection",
            file.as_uri(): "neither an HTTP URL nor a data URL",
        }.items():
            with pytest.raises(InvalidRequest, match=f"`part`.*{cause}") as refusal:
                pixels_of(rig, url)
            assert "secret" not in str(refusal.value)
    monkeypatch.setattr(fetcher, "IMAGE_FETCH_SECONDS", 0.05)
    with pytest.raises(InvalidRequest, match=r"takes more than 0\.05 s"):
        pixels_of(rig, f"{listed.url}/silent")
    assert rig.budget.held_bytes == 0


def test_which_urls_a_list_covers():
    """Nothing is fetched here."""
    hosts = map(IMAGE_HOST.parse, ("Images.test", "*.cdn.test", "[::1]:9000", "bücher.test"))
    allowed = fetcher.Fetcher(list(hosts), 1).allowed
    for url in (
        "https://IMAGES.test/",
        "http://images.test:80",
        "https://a.b.cdn.test",
        "http://[::1]:9000",
        "http://bücher.test",
    ):
        assert allowed(url, "part")
    for url in (
        "http://images.test:81",
        "http://images.test.other.test",
        "http://cdn.test",
        "http://acdn.test",
        "http://[::1]",
    ):
        with pytest.raises(InvalidRequest, match="does not list"):
            allowed(url, "part")
    for host in ("*", "https://images.test", "images.test/a", "images.test:0"):
        with pytest.raises(ValueError, match="a host with no scheme"):
            IMAGE_HOST.parse(host)
