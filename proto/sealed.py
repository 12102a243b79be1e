"""A request inside a completion's `sealed_request`, where a router in front cannot change it."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from lockstep.proto.identity import short_hash
from lockstep.proto.results import RecordedUrl, Replay, Url

CARRIER_URL = "/v1/completions"


class SealedRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    url: Url | RecordedUrl
    body: dict[str, Any]
    replay: dict[str, Any] | None = None  # a `Replay`


def seal(url: str, body: dict[str, Any], replay: Replay | None, model: str) -> dict[str, Any]:
    """The completion that carries it. The other fields are for a router, which chooses a worker by the model."""
    sealed = {"url": url, "body": body, "replay": replay and replay.model_dump(mode="json")}
    text = json.dumps(sealed, separators=(",", ":"))
    # Routers that seek a cached prefix go by the prompt, and a constant one would send everything to one worker.
    return {"model": model, "prompt": short_hash(text), "max_tokens": 1, "sealed_request": text}
