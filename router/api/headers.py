"""TGI's response headers, and ours."""

import re
from collections.abc import Collection, Sequence

from lockstep.router.http.routes import Exchange
from lockstep.router.observability.metrics import Summary
from lockstep.router.requests.generation import Generation, token_counts
from lockstep.router.requests.pool_request import Pooled

_MOST_NAMED = 32


def name_ignored(exchange: Exchange, fields: Sequence[str]) -> None:
    """Tells the client what it asked for in vain."""
    if fields:
        exchange.headers["x-ignored-fields"] = ", ".join(fields[:_MOST_NAMED])


def served_name(exchange: Exchange) -> str:
    """Of the adapter or the model that answers, whatever the request called it."""
    first = exchange.ticket.generations[0]
    adapter = first.request.adapter_id or first.request.model if first.job.weights.adapter else None
    return adapter or exchange.settings.model_name


def stream_headers(exchange: Exchange, generations: Sequence[Generation]) -> dict[str, str]:
    """What is known before the first token."""
    prompts = {id(each.request): each.request.prompt for each in generations}.values()
    replicas = {each.replica for each in generations if each.replica is not None}
    headers = _server_headers(exchange, generations[0].job.weights.fingerprint, replicas)
    headers["x-compute-characters"] = str(sum(len(prompt) for prompt in prompts if isinstance(prompt, str)))
    if day := exchange.ticket.template_date:
        headers["x-template-date"] = day.isoformat()
    return headers


def answer_headers(exchange: Exchange, generations: Sequence[Generation]) -> dict[str, str]:
    """For finished generations. The times are the slowest one's."""
    slowest = max(map(exchange.ticket.summary, generations), key=lambda summary: summary.total_s)
    return {
        **stream_headers(exchange, generations),
        **_time_headers(slowest),
        "x-time-per-token": str(int(1000 * slowest.inference_s / max(slowest.generated_tokens, 1))),
        **{f"x-{name.replace('_', '-')}": str(count) for name, count in token_counts(generations).items()},
    }


def pooled_headers(exchange: Exchange, pooled: Pooled) -> dict[str, str]:
    return {
        **_server_headers(exchange, pooled.weights.fingerprint, pooled.replicas),
        **_time_headers(pooled.summary),
        **dict.fromkeys(("x-prompt-tokens", "x-compute-tokens"), str(sum(pooled.token_counts))),  # the second is TEI's
    }


def _server_headers(exchange: Exchange, fingerprint: str, replicas: Collection[int]) -> dict[str, str]:
    # Such as `2-nvidia-h100` or `1-cpu-avx512`.
    device = "-".join([str(exchange.settings.num_shards), *re.findall(r"[a-z0-9]+", exchange.info.device_name.lower())])
    headers = {"x-compute-type": exchange.settings.compute_type or device, "x-system-fingerprint": fingerprint}
    if replicas:
        headers["x-replica"] = ",".join(map(str, sorted(replicas)))
    return headers


def _time_headers(summary: Summary) -> dict[str, str]:
    seconds = {
        "x-total-time": summary.total_s,
        "x-validation-time": summary.validation_s,
        "x-queue-time": summary.queue_s,
        "x-inference-time": summary.inference_s,
    }
    in_ms = {name: str(int(1000 * value)) for name, value in seconds.items()}
    return {"x-compute-time": f"{summary.total_s:.6f}", **in_ms}
