"""Files of JSON lines, and the requests of OpenAI's batch format in them."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

import orjson

from lockstep.launcher.clients.terminal import CommandError
from lockstep.proto.results import PoolingUrl, Url

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
VERSION_1_URLS = (CHAT, COMPLETIONS)
POOLING_URLS = get_args(PoolingUrl)  # they generate nothing, so they have no seed, date or tokens

# Bytes that cannot be decoded become a lone surrogate, which no JSON has, and so spoil only their own line.
SPOIL = "lockstep.spoil"
codecs.register_error(SPOIL, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class BatchRequest:
    line: int
    custom_id: str | int
    url: str
    body: dict[str, Any]
    chars: int = 0  # of its line


@dataclass(frozen=True)
class BadLine:
    line: int
    cause: str
    custom_id: str | int | None = None


def numbered_lines(path: Path, keep_ends: bool = False) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, in any Unicode encoding and with any line ending, numbered as an editor does."""
    try:
        with open(path, "rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for number, line in enumerate(io.TextIOWrapper(file, encoding, errors=SPOIL), 1):
                if text := line.lstrip("\ufeff").strip():  # `cat` leaves each file's byte order mark in place
                    yield number, text + "\n" * (keep_ends and line.endswith("\n"))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None


def count_lines(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    return None if os.path.exists(path) and not os.path.isfile(path) else sum(1 for _ in numbered_lines(path))


def read_requests(path: Path) -> Iterator[BatchRequest | BadLine]:
    return (_parse(number, text) for number, text in numbered_lines(path))


def _parse(line: int, text: str) -> BatchRequest | BadLine:
    try:
        entry = orjson.loads(text.encode())
        orjson.dumps([[[entry]]])  # a result holds it about this deep
    except UnicodeEncodeError as error:
        return BadLine(line, f"column {error.start + 1} is not UTF-8; save the file as UTF-8")
    except orjson.JSONDecodeError as error:
        return BadLine(line, f"it is not valid JSON at column {error.colno} ({error.msg}); write one object per line")
    except orjson.JSONEncodeError:
        return BadLine(line, "it is nested too deeply")
    if not isinstance(entry, dict):
        return BadLine(line, "it is not a JSON object; write one object per line, with `custom_id`, `url` and `body`")
    custom_id, url, body = entry.get("custom_id"), entry.get("url"), entry.get("body")
    if not isinstance(custom_id, str | int):
        return BadLine(line, "`custom_id` must be a string that names the request")
    if str(entry.get("method") or "POST").upper() != "POST":
        return BadLine(line, "`method` must be POST", custom_id)
    if not isinstance(url, str) or url not in get_args(Url):
        return BadLine(line, f"`url` must be one of {', '.join(get_args(Url))}", custom_id)
    if not isinstance(body, dict):
        return BadLine(line, "`body` must be an object that holds the request", custom_id)
    return BatchRequest(line, custom_id, url, body, len(text))
