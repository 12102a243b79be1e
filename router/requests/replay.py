"""The header with which `lockstep verify` pins what a recorded request left to chance, the clock or its connection."""

from collections.abc import Mapping

from pydantic import ValidationError

from lockstep.proto.results import REPLAY_HEADER, Replay
from lockstep.router.errors import InvalidRequest


def read_replay(headers: Mapping[str, str]) -> Replay | None:
    """From HTTP's headers or gRPC's metadata."""
    if (given := headers.get(REPLAY_HEADER)) is None:
        return None
    try:
        return Replay.model_validate_json(given.encode(errors="replace"))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"`{name}`: " for name in first["loc"][:1])
        raise InvalidRequest(
            f"the header `{REPLAY_HEADER}` must be a JSON object with `seeds`, `template_date` or `max_tokens` "
            f"({place}{first['msg']})"
        ) from None


def check_counts(replay: Replay, prompts: int, choices: int) -> None:
    for name, given, count, unit in (
        ("seeds", replay.seeds, prompts, "prompt"),
        ("max_tokens", replay.max_tokens, choices, "choice"),
    ):
        if given and len(given) != count:
            raise InvalidRequest(
                f"`{name}` in the header `{REPLAY_HEADER}` must have {count} items, one for each {unit}. "
                f"Given: {len(given)}"
            )
