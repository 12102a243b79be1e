"""`lockstep run` and `lockstep verify`. What they need is imported when they run, so that `--help` stays quick."""

import os
import secrets
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from lockstep.launcher.clients.terminal import DEFAULT_URL, ApiKey, exit_on_error, printable

_Concurrency = Annotated[int | None, typer.Option(min=1, help="Choices at once.", show_default="the server's limit")]
_Timeout = Annotated[float, typer.Option(min=0.001, help="Seconds to wait for a server that is down or unhealthy.")]
_Routed = Annotated[
    str | None,
    typer.Option(help="The model to ask a router for.", show_default="each request's, or the first that it lists"),
]
_INTERRUPTED = "Interrupted; the same command resumes."
PASSES_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def run(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The results. If it exists, the run resumes.")],
    url: Annotated[str | None, typer.Option(help="A running server.", show_default=DEFAULT_URL)] = None,
    model_id: Annotated[
        str | None, typer.Option(help="Start a server for this run. Flags of `lockstep serve` may follow.")
    ] = None,
    routed_model: _Routed = None,
    concurrency: _Concurrency = None,
    api_key: ApiKey = None,
    timeout: _Timeout = 120,
) -> None:
    """Answer a file of requests, and store with each answer what `lockstep verify` needs to replay it.

    Exits 0 if every line was answered, 1 if some got an error line, and 2 if the run could not finish.
    """
    from lockstep.launcher.clients.batch.own_server import OwnServer
    from lockstep.launcher.clients.batch.running import ANSWERED, FAILED, run_file
    from lockstep.launcher.clients.batch.sender import Sender

    if url and model_id:
        raise typer.BadParameter("give --url or --model-id, not both")
    if source.startswith("-"):
        raise typer.BadParameter(f"the input file must come before {source}; for standard input, write /dev/stdin")
    if context.args and not model_id:
        raise typer.BadParameter(f"{context.args[0]} is unexpected; a server's flags go with --model-id")
    server = OwnServer(model_id, context.args) if model_id else None
    with exit_on_error(2), ExitStack() as cleanup:
        _end_on_sigterm(cleanup)

        def connect() -> Sender:
            if server:
                return Sender(cleanup.enter_context(server).wait_for_url(), server.api_key, timeout, concurrency)
            return Sender(url or DEFAULT_URL, api_key, timeout, concurrency, routed_model)

        try:
            counts = run_file(Path(source), output, connect, server.check_alive if server else lambda: None)
        except KeyboardInterrupt:
            typer.echo(_INTERRUPTED, err=True)
            raise typer.Exit(130) from None
    failed = f", and {counts[FAILED]} failed: see their `error`" if counts[FAILED] else ""
    typer.echo(f"{counts[ANSWERED]} of {counts.total()} requests are answered in {output}{failed}.", err=True)
    raise typer.Exit(1 if failed else 0)


def _end_on_sigterm(cleanup: ExitStack) -> None:
    """Without an exception, which a finalizer could swallow or the event loop not survive. No result is buffered."""

    def end(*_: object) -> NoReturn:
        try:
            cleanup.close()
            os.write(2, f"{_INTERRUPTED}\n".encode())
        finally:
            os._exit(130)

    before = signal.signal(signal.SIGTERM, end)
    cleanup.callback(signal.signal, signal.SIGTERM, before)


def verify(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="What `lockstep run` or --record wrote: files, folders or some lines."),
    ],
    url: Annotated[str, typer.Option(help="The server to replay them on.")] = DEFAULT_URL,
    sample: Annotated[int | None, typer.Option(min=1, help="Replay this many, at random.", show_default="all")] = None,
    seed: Annotated[int | None, typer.Option(help="Chooses the sample.", show_default="a new one")] = None,
    routed_model: _Routed = None,
    concurrency: _Concurrency = None,
    api_key: ApiKey = None,
    timeout: _Timeout = 120,
) -> None:
    """Replay stored results, and compare every token id, logprob, vector and member of the reply.

    Exits 0 if all are the same, 1 if any differs, and 2 if some could not be checked.
    """
    from lockstep.launcher.clients.batch.sender import Sender
    from lockstep.launcher.clients.batch.verifying import DIFFERENT, EMPTY, SAME, SKIPPED, TORN, UNCHECKED, verify_files

    seed = secrets.randbits(32) if seed is None else seed
    if sample:
        typer.echo(f"Sampling with --seed {seed}")
    with exit_on_error(2):
        sender = Sender(url, api_key, timeout, concurrency, routed_model)
        counts, notes, compared = verify_files(results, sender, sample, seed)
    for note in notes:
        typer.echo(printable(note))
    replayed = counts[SAME] + counts[DIFFERENT]
    rest = "".join(f"; {counts[kind]} {kind}" for kind in (UNCHECKED, SKIPPED, EMPTY, TORN) if counts[kind])
    if counts[DIFFERENT]:
        typer.secho(f"DIFFERENT: {counts[DIFFERENT]} of {replayed} results differ{rest}.", fg="red")
        raise typer.Exit(1)
    if counts[UNCHECKED] or not replayed:
        typer.secho(f"INCOMPLETE: {replayed} results were replayed, and none differs{rest}.", fg="yellow")
        raise typer.Exit(2)
    typer.secho(f"SAME: every {compared} is equal in {replayed} results{rest}.", fg="green")
