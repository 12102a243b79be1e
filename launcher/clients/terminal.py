"""What the tools share on the command line: options, and how they fail."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:3000"
KEY_VARIABLE = "LOCKSTEP_API_KEY"

Model = Annotated[str | None, typer.Option(help="The model's name.", show_default="the first that the server lists")]
ApiKey = Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="Sent as a bearer token.")]
Timeout = Annotated[float, typer.Option(min=0.001, help="Seconds of silence after which a request has failed.")]

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class CommandError(Exception):
    """One line for the user."""


class ServerError(CommandError):
    """The status is None where no answer came. `reason` and `body` are what the server said, if it said anything."""

    def __init__(self, message: str, status: int | None = None, reason: str = "", body: object = None) -> None:
        super().__init__(message)
        self.status, self.reason, self.body = status, reason or message, body


def printable(text: str) -> str:
    """A server's text without the control characters that would drive the terminal."""
    return _CONTROL.sub("", text)


def complain(message: object) -> None:
    typer.echo(f"Error: {printable(str(message))}", err=True)


@contextmanager
def exit_on_error(status: int) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        complain(error)
        raise typer.Exit(status) from None
