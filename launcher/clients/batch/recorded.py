"""Replays a line that a server wrote with --record."""

from typing import Any

from lockstep.launcher.clients.batch import results
from lockstep.launcher.clients.batch.requests import GENERATE, BatchRequest
from lockstep.launcher.clients.batch.sender import Sender
from lockstep.launcher.clients.terminal import ServerError
from lockstep.proto.results import PROOF_MEMBER, Proof, Recording, Replay, StoredResult, digest

_NO_PROOF = (
    "the server did not replay the request: check --url, and that any proxy passes on a completion's `sealed_request`"
)
_CONFIRMED = ("texts", "finish_reasons", "images")  # of a recording, which a reply's proof has too
_STOPS = ("stop", "stop_sequences")
_NESTS = ("parameters", "sampling_params", "instances")  # where an API has its stop strings, if not at the top


class Unconfirmable(Exception):
    """The replay had another input, so it says nothing of the stored answer."""


async def replay(sender: Sender, request: BatchRequest, stored: StoredResult, was: Recording) -> StoredResult:
    """The line that this server would have recorded, had its client left at the same token."""
    proof = stored.lockstep
    cuts = [None if reason else len(tokens) for tokens, reason in zip(proof.tokens, was.finish_reasons, strict=False)]
    try:
        limits = [None if cut is None else max(cut, 1) for cut in cuts]
        pins = {"seeds": was.prompt_seeds, "template_date": proof.template_date, "max_tokens": limits}
        pinned = Replay.model_validate(pins, strict=False)
    except ValueError:
        raise Unconfirmable("its seeds or its date are not valid") from None
    url = GENERATE if request.url == "/generate_stream" else request.url
    reply = await sender.call(url, results.unstreamed(request.body), pinned)
    body: Any = reply["data"] if reply.keys() == {"data"} else reply  # TGI's `/` has its reply in a list
    try:
        given = (body[0] if isinstance(body, list) else body).pop(PROOF_MEMBER)
        now = Recording.model_validate(vars(was) | {name: given[name] for name in _CONFIRMED})
        fresh = Proof(version=proof.version, line=proof.line, request=proof.request, recording=now, **given)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ServerError(_NO_PROOF) from None
    if changed := [field for field, pixels in was.images.items() if now.images.get(field, pixels) != pixels]:
        raise Unconfirmable(f"the image at the URL in `{changed[0]}` has changed since it was recorded")
    for index, (cut, text) in enumerate(zip(cuts[: len(fresh.tokens)], was.texts, strict=False)):
        if cut is not None:
            fresh.tokens[index], now.finish_reasons[index] = fresh.tokens[index][:cut], None
            if not cut:
                now.texts[index] = ""
            elif now.texts[index].startswith(text) and _has_stops(request.body):
                now.texts[index] = text  # the replay's end released what might have begun a stop string
    fresh.seed = proof.seed if proof.seed in fresh.seeds else None
    fresh.digest = digest(fresh.tokens)
    response = stored.response and stored.response.model_copy(update={"status_code": 200, "body": body})
    return StoredResult(custom_id=stored.custom_id, response=response, error=None, lockstep=fresh)


def _has_stops(fields: Any) -> bool:
    if isinstance(fields, list):
        return any(map(_has_stops, fields))
    return isinstance(fields, dict) and (
        any(map(fields.get, _STOPS)) or any(_has_stops(fields.get(name)) for name in _NESTS)
    )
