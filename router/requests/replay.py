"""Whether what `lockstep verify` pins fits the request that it replays."""

from lockstep.proto.results import Replay
from lockstep.router.errors import InvalidRequest


def check_counts(replay: Replay, prompts: int, choices: int) -> None:
    for name, given, count, unit in (
        ("seeds", replay.seeds, prompts, "prompt"),
        ("max_tokens", replay.max_tokens, choices, "choice"),
    ):
        if given and len(given) != count:
            raise InvalidRequest(f"`replay.{name}` must have {count} items, one for each {unit}. Given: {len(given)}")
