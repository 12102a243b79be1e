"""The tables of flags in docs/usage.md. `python -m lockstep.launcher.cli.manual docs/usage.md` updates them."""

import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cli.options import declarations, show_default

_MARKER = "<!-- The rest of this page is generated: python -m lockstep.launcher.cli.manual docs/usage.md -->\n"


def updated(page: str) -> str:
    return page[: page.index(_MARKER)] + _MARKER + "".join(f"{line}\n" for line in _tables())


def _tables() -> Iterator[str]:
    for group, members in groupby(declarations(Flags), key=lambda member: member[1].group):
        yield from ("", f"### {group}", "", "| Flag | Variable | Default | Meaning |", "|---|---|---|---|")
        for name, declared, default in members:
            spelling = f"{declared.spelling(name)} {declared.kind.metavar}".strip()
            spellings = (spelling, declared.short) if declared.option else ()
            cells = [_code(*spellings), _code(*declared.variables(name)), _code(show_default(default))]
            yield f"| {' | '.join(cells)} | {declared.description()} |"


def _code(*words: str | None) -> str:
    return ", ".join(f"`{word}`" for word in words if word)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text()))
