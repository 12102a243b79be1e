"""One log format for every process: a line a record on stdout, as text or JSON, filtered as TGI's LOG_LEVEL is."""

import json
import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.output import QueuedOutput
from lockstep.proto.settings import LogSettings

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}
_TGI_TARGETS = {
    "text_generation_launcher": "lockstep.launcher",
    "text_generation_router": "lockstep.router",
    "text_generation_router_v3": "lockstep.router",
    "text_generation_server": "lockstep.shard",
}
# Whatever could forge a line, drive a terminal, reorder what is shown or fail to encode.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BARE_VALUE = re.compile(r"[\w./:+,-]+")
_OUTPUT = QueuedOutput()  # a process has one stdout, however often it is configured


def configure(settings: LogSettings, name: str) -> None:
    """Send this process's logging to stdout. `name` says which process it is, such as `router` or `shard 0`.

    A record may carry `extra={"fields": {...}}`, which becomes `key=value` pairs in text and members in JSON.
    """
    default, by_logger = parse_filter(settings.level)
    handler = _Handler(partial(_as_json if settings.json else _as_text, name))
    _OUTPUT.describe_gap = handler.describe_gap
    # Libraries say too much below a warning, URLs and headers included, so they must be asked for by name.
    logging.basicConfig(handlers=[handler], level=max(default, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for logger, level in {"lockstep": default, "__main__": default, **by_logger}.items():
        logging.getLogger(logger).setLevel(level)


def flush() -> None:
    """Before `os._exit`, or a message on which the launcher kills this process. An ordinary exit does it by itself."""
    _OUTPUT.flush()


def dropped_lines() -> int:
    """How many of this process's lines stdout did not take."""
    return _OUTPUT.dropped_lines


def parse_filter(text: str) -> tuple[int, dict[str, int]]:
    """The default level and each named logger's level, from a list such as `info,text_generation_router=debug`."""
    default, by_logger = logging.INFO, {}
    for directive in filter(None, map(str.strip, text.split(","))):
        target, _, level_name = map(str.strip, directive.rpartition("="))
        level = _LEVELS.get(level_name.lower())
        if level is None:
            raise StartupError(
                f"LOG_LEVEL has no level named {level_name!r}: use debug, info, warn, error or off, "
                "or a list such as info,lockstep.router=debug"
            )
        if target:
            by_logger[_TGI_TARGETS.get(target.partition("::")[0], target)] = level
        else:
            default = level
    return default, by_logger


class _Handler(logging.Handler):
    def __init__(self, render: Callable[[logging.LogRecord], str]) -> None:
        super().__init__()
        self._render = render

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock: a finalizer may log from the writing thread, which holds the output's."""
        try:
            _OUTPUT.write(self._encode(record))
        except Exception:
            self.handleError(record)
        return True

    def flush(self) -> None:
        _OUTPUT.flush()

    def describe_gap(self, count: int) -> bytes:
        message = "%d log lines were dropped here, because the output was not being read"
        return self._encode(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (count,), None))

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self._render(record)}\n".encode()


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _level(record: logging.LogRecord) -> str:
    return {"WARNING": "WARN", "CRITICAL": "ERROR"}.get(record.levelname, record.levelname)


def _as_text(process: str, record: logging.LogRecord) -> str:
    pairs = (f"{key}={_show(value)}" for key, value in getattr(record, "fields", {}).items())
    text = " ".join([record.getMessage(), *pairs])
    if record.exc_info:
        text += "\n" + logging.Formatter().formatException(record.exc_info)
    # Tables and tracebacks keep their lines, indented so that none can pass for a record of its own.
    text = "\n    ".join(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], line) for line in text.split("\n"))
    return f"{_timestamp(record)} {_level(record):>5} {process}: {text}"


def _as_json(process: str, record: logging.LogRecord) -> str:
    fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
    if record.exc_info:
        fields["exception"] = logging.Formatter().formatException(record.exc_info)
    entry = {
        "timestamp": _timestamp(record),
        "level": _level(record),
        "message": fields["message"],  # TGI's router puts it here, and its launcher under `fields`
        "fields": fields,
        "target": record.name,
        "process": process,
    }
    return json.dumps(entry, default=str)


def _show(value: Any) -> str:
    return value if isinstance(value, str) and _BARE_VALUE.fullmatch(value) else json.dumps(value, default=str)
