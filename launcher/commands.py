"""The commands, and how their errors become one line and an exit status."""

import asyncio
import dataclasses
import json
import logging
import os
import sys
from typing import Annotated, Any

import typer

from lockstep.launcher import settings
from lockstep.launcher.cli import checks, options
from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cli.hints import HINTS
from lockstep.launcher.host import about, instance
from lockstep.launcher.hub import models
from lockstep.launcher.hub.contents import Need
from lockstep.launcher.launch import launch
from lockstep.launcher.plan import plan
from lockstep.launcher.supervise.process import Spawner
from lockstep.launcher.supervise.signals import Stopper
from lockstep.proto.release import release
from lockstep.proto.runtime import logs
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import LogSettings

log = logging.getLogger(__name__)

_SERVE = "Serve a model over HTTP and gRPC, with the same answer under any load."
_PLAN = "Print the memory plan of a launch with these flags, without the weights."
_VARIABLES = "Each flag is also read from the environment: --max-best-of from MAX_BEST_OF. The command line wins."
_AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Command = options.command_class(Flags)
_SyntaxError: Any = typer.BadParameter.__base__  # typer does not export its parser's own usage error


def run(app: typer.Typer) -> int:
    logs.configure(LogSettings(), "launcher")
    try:
        return app(standalone_mode=False) or 0
    except (_SyntaxError, options.UsageError) as error:
        message = str(error) if isinstance(error, options.UsageError) else _syntax_message(error)
        print(f"Error: {message.rstrip('.')}. See --help.", file=sys.stderr)
        return 2
    except StartupError as error:
        if log.isEnabledFor(logging.ERROR):
            log.error("%s", error)
        else:
            print(f"Error: {error}", file=sys.stderr)
        return 1
    except typer.Abort:
        return 130


def _syntax_message(error: Any) -> str:
    theirs = getattr(error, "option_name", None)
    if theirs in HINTS and error.ctx.command.name in ("serve", "plan"):
        return f"there is no {theirs}; {HINTS[theirs]}"
    return error.format_message()


def _app() -> typer.Typer:
    return typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )


def _read_flags(typed: dict[str, Any]) -> Flags:
    _print_version(bool(typed.get("version")))
    if typed.get("model") and typed.get("model_id"):
        raise options.UsageError(f"unexpected argument {typed['model']!r}; a switch takes no value")
    flags = Flags.read({**typed, "model_id": typed.get("model_id") or typed.get("model")}, os.environ)
    logs.configure(settings.log_settings(flags), "launcher")
    return flags


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lockstep {release()}")
        raise typer.Exit


def _checked_flags(typed: dict[str, Any]) -> Flags:
    flags = _read_flags(typed)
    if flags.env:
        log.info("%s", about.environment(flags))
    checks.check_flags(flags)
    return flags


def _add_serve(app: typer.Typer, spawner: Spawner) -> None:
    def serve(typed: dict[str, Any]) -> None:
        flags, stopper = _checked_flags(typed), Stopper()
        asyncio.run(stopper.run(launch(flags, spawner, stopper)))

    app.command("serve", cls=_Command, help=_SERVE, epilog=_VARIABLES)(options.as_command(Flags, serve))


def launcher_app(spawner: Spawner) -> typer.Typer:
    _add_serve(app := _app(), spawner)
    return app


def lockstep_app(spawner: Spawner, *, with_tools: bool) -> typer.Typer:
    app = _app()

    @app.callback(invoke_without_command=True)
    def root(
        context: typer.Context,
        version: Annotated[bool, typer.Option("--version", "-V", help="Print the version and exit.")] = False,
    ) -> None:
        """An LLM server that gives the same answer under any load."""
        _print_version(version)
        if context.invoked_subcommand is None:
            typer.echo(context.get_help())

    _add_serve(app, spawner)
    command = options.as_command(Flags, _plan, as_json=_AsJson)
    app.command("plan", cls=_Command, help=_PLAN, epilog=_VARIABLES)(command)
    app.command()(ps)
    if with_tools:
        from lockstep.launcher.clients import chat, check
        from lockstep.launcher.clients.batch import commands as batch
        from lockstep.launcher.tools import bench

        app.command(context_settings=batch.PASSES_FLAGS_ON)(batch.run)
        for tool in (batch.verify, chat.chat, check.check, bench.bench):
            app.command()(tool)
    return app


def _plan(typed: dict[str, Any]) -> None:
    output = os.dup(1)
    if typed["as_json"]:
        os.dup2(2, 1)  # the log, ours and a download's, must not get into the JSON
    asyncio.run(plan(_checked_flags(typed), output, as_json=bool(typed["as_json"])))


def ps(as_json: _AsJson = False) -> None:
    """List the instances that run on this machine."""
    records = instance.running()
    if as_json:
        print(json.dumps([dataclasses.asdict(record) for record in records]))
        return
    rows = [[column.name.upper() for column in dataclasses.fields(instance.Record)]]
    rows += [[str(value or "-") for value in dataclasses.astuple(record)] for record in records]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def server_app() -> typer.Typer:
    app = _app()
    app.command("download-weights")(download_weights)

    @app.command(hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
    def serve() -> None:
        raise StartupError(
            "`text-generation-server serve` is refused: a shard cannot run alone; "
            "`text-generation-launcher --grpc-uds PATH` serves TGI's gRPC clients"
        )

    return app


def download_weights(
    model_id: Annotated[str, typer.Argument(help="A hub id or org/repo:Q4_K_M, or a folder or file to check.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    extension: Annotated[str, typer.Option(help=".safetensors or .gguf. The model's id decides.")] = ".safetensors",
    auto_convert: Annotated[bool | None, typer.Option(help="Ignored: pickled weights are never loaded.")] = None,
    logger_level: Annotated[str | None, typer.Option(help="debug, info, warning or error.")] = None,
    json_output: Annotated[bool, typer.Option("--json-output", help="Log one JSON object per line.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Ignored: none is run.")] = False,
    merge_lora: Annotated[bool, typer.Option("--merge-lora", help="Refused: use --lora-adapters at launch.")] = False,
) -> None:
    """Fetch all that a launch needs into the cache, or update a cached model to its revision's newest commit."""
    flags = _read_flags(
        {"model_id": model_id, "revision": revision, "log_level": logger_level, "json_output": json_output}
    )
    if merge_lora:
        raise StartupError("--merge-lora is refused: serve a LoRA adapter with --lora-adapters, or merge it with peft")
    if extension not in (".safetensors", ".gguf"):
        raise StartupError(f"--extension {extension} is refused: only .safetensors and .gguf weights are ever loaded")
    for name, given in (("--auto-convert", auto_convert), ("--trust-remote-code", trust_remote_code)):
        if given:
            log.warning("%s is ignored: neither pickled weights nor remote code are ever loaded", name)
    model = asyncio.run(models.fetch(flags, Need.WEIGHTS, models.find(flags, Need.WEIGHTS), update=True))
    log.info("Successfully downloaded weights for %s: they are in %s", model_id, model.path)
