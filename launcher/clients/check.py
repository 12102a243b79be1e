"""`lockstep check`: whether a running server gives the same request the same answer."""

import asyncio
import secrets
from enum import StrEnum
from typing import Annotated

import typer

from lockstep.launcher.clients.terminal import DEFAULT_URL, ApiKey, Model, Timeout, exit_on_error, printable


class Api(StrEnum):
    auto = "auto"
    tgi = "tgi"
    completions = "completions"
    chat = "chat"
    embeddings = "embeddings"
    rerank = "rerank"
    predict = "predict"


def check(
    url: Annotated[str, typer.Argument(help="Any TGI-, TEI- or OpenAI-compatible server.")] = DEFAULT_URL,
    api: Annotated[
        Api, typer.Option(help="auto: the one that the server's /info suggests, else completions.")
    ] = Api.auto,
    max_tokens: Annotated[int, typer.Option(min=1, help="Length of each answer.")] = 32,
    rounds: Annotated[int, typer.Option(min=1, help="How often each request is sent amid other traffic.")] = 3,
    traffic: Annotated[int, typer.Option(min=1, help="Clients that make the other traffic.")] = 6,
    seed: Annotated[int | None, typer.Option(help="Chooses the requests.", show_default="new ones")] = None,
    model: Model = None,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
) -> None:
    """Check that a server answers a seeded request the same way alone, again, on each replica and amid traffic.

    A text to embed or score is sent in batches too, and a model that reads pictures is shown one.
    Exits 0 if every token, logprob or vector was equal, 1 if any differed, and 2 if the check could not be made.
    """
    from lockstep.launcher.clients.determinism import examine, first_differences
    from lockstep.launcher.clients.http import HttpClient

    seed = secrets.randbits(32) if seed is None else seed
    with exit_on_error(2):
        client = HttpClient(url, api_key, timeout)
        typer.echo(f"Checking {client.url} with --seed {seed}")
        options = {"seed": seed, "max_tokens": max_tokens, "rounds": rounds, "traffic": traffic}
        findings = asyncio.run(examine(client, api=api.value, model=model, timeout_s=timeout, **options))

    for trial in findings.trials:
        verdict = f"{len(trial.differing)} of {len(trial.repeats)} repeats differ" if trial.differing else "same"
        typer.echo(f"  {trial.probe.name}: {verdict}")
        for when, answer in dict(reversed(trial.differing)).items():  # the first under each circumstance
            for line in first_differences(trial.alone, answer):
                typer.echo(f"    {when}, {line}")
    for replica, cause in findings.unreached.items():
        typer.echo(printable(f"  replica {replica} was not reached: {cause}"))

    repeats = sum(len(trial.repeats) for trial in findings.trials)
    differing = sum(len(trial.differing) for trial in findings.trials)
    reached = f", on {findings.replicas - len(findings.unreached)} of {findings.replicas} replicas" * (
        findings.replicas > 1
    )
    setting = f"through the {findings.api} API{reached}, among {findings.other_requests} other requests"
    if differing:
        typer.secho(
            f"DIFFERENT: {differing} of {repeats} repeats differed from the first answer ({setting}).", fg="red"
        )
        raise typer.Exit(1)
    if findings.unreached:
        typer.secho(f"INCOMPLETE: none of {repeats} repeats differed ({setting}).", fg="yellow")
        raise typer.Exit(2)
    if any(trial.alone.numbers for trial in findings.trials):
        typer.secho(f"SAME: every vector and score was equal in {repeats} repeats ({setting}).", fg="green")
    elif any(trial.alone.tokens for trial in findings.trials):
        typer.secho(f"SAME: every token and logprob was equal in {repeats} repeats ({setting}).", fg="green")
    elif any(trial.alone.text for trial in findings.trials):
        typer.secho(f"SAME TEXT in {repeats} repeats ({setting}).", fg="yellow")
        typer.echo("The server reported no logprobs, so small differences would not show.")
    else:
        typer.echo("Every answer was empty, so nothing was compared; try --api chat.")
        raise typer.Exit(2)
