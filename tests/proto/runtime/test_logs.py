import json
import re
import subprocess
import sys

import pytest

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.logs import parse_filter

HOSTILE = "100%s {x} \x1b[2J\r\n2026-01-01T00:00:00.000000Z ERROR forged \u2028\ud83e é"


def logged(statements, **settings):
    """In a process of its own, since logging is configured for a whole process."""
    program = (
        "from logging import getLogger\nfrom lockstep.proto import settings\n"
        "from lockstep.proto.runtime import logs\n"
        f"logs.configure(settings.LogSettings(**{settings!r}), 'shard 0')\n{statements}"
    )
    done = subprocess.run([sys.executable, "-P", "-X", "utf8", "-c", program], capture_output=True, check=True)
    assert not done.stderr
    return done.stdout.decode().splitlines()


def test_a_filter_list_sets_levels_by_tgis_names_and_ours():
    names = ["lockstep.router.api", "lockstep.shard.runner", "lockstep.launcher", "aiohttp", "httpx"]
    statements = f"for name in {names}:\n for level in (10, 20, 30): getLogger(name).log(level, f'{{name}}:{{level}}')"
    lines = logged(statements, level="INFO, text_generation_router::server=debug,lockstep.shard=off,httpx=info")
    assert [line.split()[-1] for line in lines] == [
        *("lockstep.router.api:10", "lockstep.router.api:20", "lockstep.router.api:30"),
        *("lockstep.launcher:20", "lockstep.launcher:30", "aiohttp:30", "httpx:20", "httpx:30"),
    ]


def test_an_unknown_level_is_refused_by_name():
    with pytest.raises(StartupError, match=r"LOG_LEVEL.*'loud'"):
        parse_filter("info,lockstep=loud")


def test_text_cannot_forge_a_line_or_drive_the_terminal():
    first, second = logged(f"getLogger('lockstep').warning('%s', {HOSTILE!a}, extra={{'fields': {{'a': 'b c=d'}}}})")
    assert re.fullmatch(r"\S+Z  WARN shard 0: 100%s \{x\} \\x1b\[2J\\r", first)
    assert second == r'    2026-01-01T00:00:00.000000Z ERROR forged \u2028\ud83e é a="b c=d"'


def test_json_is_one_object_a_record():
    statements = (
        f"try: 1 / 0\nexcept Exception: getLogger('lockstep').exception({HOSTILE!a}, extra={{'fields': {{'n': 1}}}})"
    )
    (entry,) = map(json.loads, logged(statements, json=True))
    assert (entry["level"], entry["message"], entry["process"], entry["fields"]["n"]) == (
        "ERROR",
        HOSTILE,
        "shard 0",
        1,
    )
    assert "ZeroDivisionError" in entry["fields"]["exception"]
