"""From a request to the body that is sent, and from the server's reply to the result that is stored."""

from typing import Any

from lockstep.launcher.clients.batch.requests import GENERATE, POOLING_URLS, VERSION_1_URLS, BadLine, BatchRequest
from lockstep.launcher.clients.terminal import ServerError
from lockstep.proto.results import (
    LIST_MEMBER,
    PROOF_MEMBER,
    VERSION,
    Proof,
    StoredError,
    StoredRequest,
    StoredResponse,
    StoredResult,
    digest,
)

NO_PROOF = (
    "the server does not report token ids and logprobs as Lockstep 0.2.0 and later do: check --url, and that any proxy "
    "passes on the field `return_proof`. A 0.1.0 server can only verify results of format version 1"
)


def own_seed(request: BatchRequest) -> Any:
    fields = request.body.get("parameters") if request.url == GENERATE else request.body
    return fields.get("seed") if isinstance(fields, dict) else None


def unstreamed(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


def unnamed(body: Any) -> Any:
    """Without the model's name, wherever an API has it."""
    if not isinstance(body, dict):
        return body
    body = {name: value for name, value in body.items() if name != "model"}
    if "sampling_params" in body:
        body["sampling_params"] = unnamed(body["sampling_params"])
    if isinstance(body.get("instances"), list):
        body["instances"] = list(map(unnamed, body["instances"]))
    return body


def pinned_body(request: BatchRequest, seed: Any, template_date: str | None) -> dict[str, Any]:
    """The request with nothing left to chance or the clock, asking for one whole reply with its proof."""
    body = unstreamed(request.body) | {"return_proof": True}
    if template_date and body.get("template_date") is None:
        body["template_date"] = template_date
    if request.url in POOLING_URLS:
        return body
    if request.url != GENERATE:
        return body | {"seed": seed}
    parameters = body.get("parameters", {"do_sample": True})  # as in TGI, leaving them out samples
    return body | {"parameters": parameters | {"seed": seed}} if isinstance(parameters, dict) else body


def failure(
    request: BatchRequest | BadLine, code: str, cause: str, response: StoredResponse | None = None
) -> StoredResult:
    return StoredResult(
        custom_id=request.custom_id,
        response=response,
        error=StoredError(code=code, message=f"line {request.line}: {cause}", line=request.line),
        lockstep=Proof(version=VERSION, line=request.line, request=_stored(request)),
    )


def success(request: BatchRequest, seed: Any, reply: dict[str, Any]) -> StoredResult:
    """The server's proof moves from its reply to the result."""
    try:
        proof = Proof(
            version=VERSION, line=request.line, request=_stored(request), seed=seed, **reply.pop(PROOF_MEMBER)
        )
        response = StoredResponse(status_code=200, request_id=reply.get("id"), body=reply.get(LIST_MEMBER, reply))
    except (LookupError, TypeError, ValueError):
        raise ServerError(NO_PROOF) from None
    proof.digest = digest(proof.tokens)
    return StoredResult(custom_id=request.custom_id, response=response, error=None, lockstep=proof)


def is_for(result: StoredResult, request: BatchRequest | BadLine) -> bool:
    stored = _stored(request)
    if result.lockstep.version == 1 and stored and stored.url not in VERSION_1_URLS:
        stored = None  # its release could not read that line
    if result.lockstep.request is None and stored and stored.url in POOLING_URLS:
        stored = None  # nor could a release that only generated
    return (result.custom_id, result.lockstep.request) == (request.custom_id, stored)


def _stored(request: BatchRequest | BadLine) -> StoredRequest | None:
    return StoredRequest.model_validate(vars(request)) if isinstance(request, BatchRequest) else None
