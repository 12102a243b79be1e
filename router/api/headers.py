"""TGI's response headers, and ours."""

import re
from collections.abc import Sequence

from lockstep.router.requests.generation import Generation
from lockstep.router.requests.service import Service


def stream_headers(service: Service, generations: Sequence[Generation], characters: int) -> dict[str, str]:
    """What is known before the first token. `characters` counts the prompts' characters."""
    headers = {
        "x-compute-type": _compute_type(service),
        "x-compute-characters": str(characters),
        "x-system-fingerprint": service.fingerprint,
    }
    if replicas := sorted({each.replica for each in generations if each.replica is not None}):
        headers["x-replica"] = ",".join(map(str, replicas))
    return headers


def answer_headers(service: Service, generations: Sequence[Generation], characters: int) -> dict[str, str]:
    """For finished generations: their tokens are summed, and the times are the slowest one's."""
    slowest = max(generations, key=lambda each: each.timings.total_s)
    timings = slowest.timings
    return stream_headers(service, generations, characters) | {
        "x-compute-time": f"{timings.total_s:.6f}",
        "x-total-time": _milliseconds(timings.total_s),
        "x-validation-time": _milliseconds(timings.validation_s),
        "x-queue-time": _milliseconds(timings.queue_s),
        "x-inference-time": _milliseconds(timings.inference_s),
        "x-time-per-token": _milliseconds(timings.inference_s / max(slowest.generated_tokens, 1)),
        "x-prompt-tokens": str(sum(len(each.prompt_ids) for each in generations)),
        "x-cached-tokens": str(sum(each.cached_tokens for each in generations)),
        "x-generated-tokens": str(sum(each.generated_tokens for each in generations)),
    }


def _compute_type(service: Service) -> str:
    """Such as `2-nvidia-h100` or `1-cpu-avx512`."""
    words = re.findall(r"[a-z0-9]+", service.info.device_name.lower())
    return service.settings.compute_type or "-".join([str(service.settings.num_shards), *words])


def _milliseconds(seconds: float) -> str:
    return str(int(seconds * 1000))
