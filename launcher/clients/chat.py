"""`lockstep chat`: a streaming conversation with a running server."""

import asyncio
import contextlib
import importlib
import re
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.launcher.clients.images import image_url, user_message
from lockstep.launcher.clients.terminal import (
    DEFAULT_URL,
    ApiKey,
    CommandError,
    Model,
    ServerError,
    Timeout,
    complain,
    exit_on_error,
    printable,
)

if TYPE_CHECKING:
    from lockstep.launcher.clients.http import HttpClient

_HELP = (
    "End a line with \\ to continue it. /image FILE adds a picture to your next message.\n"
    "Ctrl-C stops a reply, /clear starts over, /exit or Ctrl-D leaves."
)


def chat(
    url: Annotated[str, typer.Argument(help="Any OpenAI-compatible server.")] = DEFAULT_URL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A picture, or its URL, for the first message. Repeatable.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.", show_default="the server's")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.", show_default="what fits")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a conversation repeatable.")] = None,
    model: Model = None,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
) -> None:
    """Chat with a running server. From a pipe, each line is one message and only the replies are printed."""
    from lockstep.launcher.clients.http import HttpClient

    interactive = sys.stdin.isatty()
    with exit_on_error(1):
        images = list(map(image_url, image or ()))
        client = HttpClient(url, api_key, timeout)
        listed = asyncio.run(_default_model(client))  # also finds a wrong address before anything is typed
    options = {"model": model or listed, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    body = {name: value for name, value in options.items() if value is not None}
    opening = [{"role": "system", "content": system}] if system else []
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        typer.secho(f"{printable(model or listed)} at {client.url}\n{_HELP}", dim=True, err=True)

    history = list(opening)
    for text in _messages(interactive):
        if text.strip() in ("/exit", "/quit"):
            break
        if text.strip() == "/clear":
            history, images = list(opening), []
            continue
        try:
            if command := re.fullmatch(r"\s*/image(?:\s+(.*?))?\s*", text):
                images.append(image_url(_unquoted(command[1] or "")))
                continue
            asked, images = [*history, user_message(text, images)], []
            history = [*asked, {"role": "assistant", "content": _print_reply(client, body | {"messages": asked})}]
        except CommandError as error:
            complain(error)
            if not interactive:
                raise typer.Exit(1) from None


def _unquoted(name: str) -> str:
    """A terminal quotes the name of a file that is dropped on it, as for a shell."""
    with contextlib.suppress(ValueError):
        [name] = shlex.split(name)
    return name


def _messages(interactive: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if interactive else "").removesuffix("\r")
        except EOFError:
            break
        except KeyboardInterrupt:
            if not interactive:
                raise
            typer.echo()
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text
    if interactive:
        typer.echo()
    elif any(lines):
        yield "\n".join(lines)


async def _default_model(client: "HttpClient") -> str:
    from lockstep.launcher.clients.pooling import POOLING_APIS, pooling_api, pooling_kind

    async with client:
        name, info = await client.default_model(), await client.optional("/info")
    if api := pooling_api(info):
        raise ServerError(
            f"{name} at {client.url} does not generate text, so it cannot chat: its type is `{pooling_kind(info)}`. "
            f"Send texts to {POOLING_APIS[api].path}, or serve a model that generates"
        )
    return name


def _print_reply(client: "HttpClient", body: dict[str, Any]) -> str:
    """Returns what was printed, which is less than all if the user interrupted it."""
    pieces: list[str] = []

    async def stream() -> str | None:
        finish_reason = None
        async with client:
            async for frame in client.stream("/v1/chat/completions", body):
                for choice in frame.get("choices") or ():
                    pieces.append((choice.get("delta") or {}).get("content") or "")
                    typer.echo(printable(pieces[-1]), nl=False)
                    finish_reason = choice.get("finish_reason") or finish_reason
        return finish_reason

    try:
        finish_reason = asyncio.run(stream())
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        finish_reason = "interrupted"
    finally:
        if pieces:
            typer.echo()
    if finish_reason is None:
        raise ServerError(f"the reply from {client.url} broke off")
    if finish_reason == "length":
        typer.secho("[the reply reached its token limit]", dim=True, err=True)
    return "".join(pieces)
