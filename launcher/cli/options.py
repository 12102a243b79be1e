"""How a flag is declared, and how a dataclass of declarations is filled from a command line and an environment."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lockstep.launcher.cli import values


class UsageError(Exception):
    """A flag that cannot be read. Exits 2."""


@dataclass(frozen=True)
class Flag:
    group: str
    kind: values.Kind
    help: str
    short: str | None = None
    option: bool = True  # False: read from the environment alone
    env: tuple[str, ...] | None = None  # the first one set wins. None: the flag's name in upper snake case
    env_separator: str | None = None  # set for flags that may be repeated
    variadic: bool = False  # a repeatable flag that also takes several values at once, up to the next flag
    secret: bool = False
    ignored: bool = False  # accepted with a warning; the help says why it cannot matter
    refused: bool = False  # ends the launch; the help says why

    def variables(self, name: str) -> tuple[str, ...]:
        return (name.upper(),) if self.env is None else self.env

    def spelling(self, name: str) -> str:
        return "--" + name.replace("_", "-") if self.option else self.variables(name)[0]

    def description(self) -> str:
        return ("Ignored: " if self.ignored else "Refused: " if self.refused else "") + self.help


def flag(group: str, kind: values.Kind, default: Any, help: str, **details: Any) -> Any:
    declaration = Flag(group, kind, help, **details)
    return dataclasses.field(default=default, repr=not declaration.secret, metadata={"flag": declaration})


def declarations(flags_type: type) -> list[tuple[str, Flag, Any]]:
    """Name, declaration and default of every flag."""
    return [(f.name, f.metadata["flag"], f.default) for f in dataclasses.fields(flags_type) if f.metadata]


def show_default(default: Any) -> str:
    if default is None or default is False or default == ():
        return ""
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return f"{default:g}" if isinstance(default, float) else str(default).replace("True", "true")


def as_command(flags_type: type, action: Callable[[dict[str, Any]], None], **more: Any) -> Callable[..., None]:
    """A function from which typer builds a command with these flags, and `more` options by their annotations.

    The action gets them as they were typed.
    """

    def command(**typed: Any) -> None:
        action(typed)

    model = Annotated[str | None, typer.Argument(metavar="MODEL", help="Short for --model-id.", show_default=False)]
    annotations: dict[str, Any] = {"model": model, **more}
    for name, declared, default in declarations(flags_type):
        if declared.option:
            option = typer.Option(
                declared.spelling(name),
                *filter(None, [declared.short]),
                help=declared.description() + (f" Default: {shown}." if (shown := show_default(default)) else ""),
                metavar=declared.kind.metavar or None,
                show_default=False,
                rich_help_panel=declared.group,
            )
            typed = bool if declared.kind is values.SWITCH else list[str] if declared.env_separator else str
            annotations[name] = Annotated[typed | None, option]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__annotations__ = annotations
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def command_class(flags_type: type) -> type[TyperCommand]:
    """Typer's options take a fixed number of values, so `--flag a b` is handed to it as `--flag a --flag b`."""
    variadic = {declared.spelling(name) for name, declared, _ in declarations(flags_type) if declared.variadic}

    class Command(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            spread: list[str] = []
            for word in args:
                if not word.startswith("-") and len(spread) > 1 and spread[-2] in variadic:
                    spread.append(spread[-2])
                spread.append(word)
            return super().parse_args(ctx, spread)

    return Command


def read(
    flags_type: type, typed: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that were given, and for each the flag or variable that gave it. The command line wins."""
    given, sources = {}, {}
    for name, declared, _ in declarations(flags_type):
        source, texts = _find(name, declared, typed.get(name), environ)
        if not texts:
            continue
        parsed = []
        for text in texts:
            try:
                parsed.append(declared.kind.parse(text))
            except ValueError as expected:
                raise UsageError(f"{source} is {text!r}; it must be {expected}") from None
        given[name], sources[name] = tuple(parsed) if declared.env_separator else parsed[0], source
    return given, sources


def _find(name: str, declared: Flag, typed: Any, environ: Mapping[str, str]) -> tuple[str, list[str]]:
    if typed not in (None, False, [], ()):
        return declared.spelling(name), list(typed) if declared.env_separator else [str(typed)]
    for variable in declared.variables(name):
        text = environ.get(variable, "")
        if text and not declared.kind.is_ambient(text):
            parts = re.split(declared.env_separator, text) if declared.env_separator else [text]
            return variable, [part for part in parts if part]
    return "", []
