"""HTTP over a bare socket, for what no client library would send."""

import http.client
import json
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.support.server import TIMEOUT_S


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def connect(url, receive_buffer=None):
    address = urlsplit(url)
    connection = socket.socket()
    connection.settimeout(TIMEOUT_S)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect((address.hostname, address.port))
    return connection


def get(path, **headers):
    return _head("GET", path, headers)


def post_head(path, length, **headers):
    sized = {} if length is None else {"content_length": length}
    return _head("POST", path, {"content_type": "application/json", **sized, **headers})


def post(path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return post_head(path, len(data), **headers) + data


def read_reply(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def exchange(url, request):
    with connect(url) as connection:
        connection.sendall(request)
        return read_reply(connection)


def read_until(connection, marker):
    received = b""
    while marker not in received:
        data = connection.recv(65536)
        assert data, f"closed before {marker!r}, after {received[-500:]!r}"
        received += data
    return received


def _head(method, path, headers):
    lines = [f"{method} {path} HTTP/1.1", "host: localhost"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()
