"""TGI's response headers, and ours."""

import re
from collections.abc import Sequence

from lockstep.router.http.routes import Exchange
from lockstep.router.requests.generation import Generation, token_counts

_MOST_NAMED = 32


def name_ignored(exchange: Exchange, fields: Sequence[str]) -> None:
    """Tells the client what it asked for in vain."""
    if fields:
        exchange.headers["x-ignored-fields"] = ", ".join(fields[:_MOST_NAMED])


def served_name(exchange: Exchange) -> str:
    """Of the adapter or the model that answers, whatever the request called it."""
    first = exchange.ticket.generations[0]
    adapter = first.request.adapter_id or first.request.model if first.job.weights.adapter else None
    return adapter or exchange.settings.model.model_id


def stream_headers(exchange: Exchange, generations: Sequence[Generation]) -> dict[str, str]:
    """What is known before the first token."""
    prompts = {id(each.request): each.request.prompt for each in generations}.values()
    # Such as `2-nvidia-h100` or `1-cpu-avx512`.
    device = "-".join([str(exchange.settings.num_shards), *re.findall(r"[a-z0-9]+", exchange.info.device_name.lower())])
    headers = {
        "x-compute-type": exchange.settings.compute_type or device,
        "x-compute-characters": str(sum(len(prompt) for prompt in prompts if isinstance(prompt, str))),
        "x-system-fingerprint": generations[0].job.weights.fingerprint,
    }
    if day := exchange.ticket.template_date:
        headers["x-template-date"] = day.isoformat()
    if replicas := sorted({each.replica for each in generations if each.replica is not None}):
        headers["x-replica"] = ",".join(map(str, replicas))
    return headers


def answer_headers(exchange: Exchange, generations: Sequence[Generation]) -> dict[str, str]:
    """For finished generations. The times are the slowest one's."""
    slowest = max(map(exchange.ticket.summary, generations), key=lambda summary: summary.total_s)
    seconds = {
        "x-total-time": slowest.total_s,
        "x-validation-time": slowest.validation_s,
        "x-queue-time": slowest.queue_s,
        "x-inference-time": slowest.inference_s,
        "x-time-per-token": slowest.inference_s / max(slowest.generated_tokens, 1),
    }
    return {
        **stream_headers(exchange, generations),
        "x-compute-time": f"{slowest.total_s:.6f}",
        **{name: str(int(1000 * value)) for name, value in seconds.items()},
        **{f"x-{name.replace('_', '-')}": str(count) for name, count in token_counts(generations).items()},
    }
