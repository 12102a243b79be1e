"""The stored format of a result, which docs/batch.md describes. Files that a release has written must stay readable."""

import hashlib
import math
import secrets
import struct
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, Field, ValidationError

from lockstep.launcher.clients.batch.requests import CHAT, BadLine, BatchRequest
from lockstep.launcher.clients.terminal import ServerError

VERSION = 1
LINE_START = b'{"id":"batch_req_'

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Logprob = Annotated[float, Field(ge=-3.4028235e38, le=3.4028235e38)]
Tokens = list[list[tuple[TokenId | None, Logprob | None, str]]]  # for each choice; an echoed prompt's have no id


class StoredRequest(BaseModel):
    url: Literal["/v1/chat/completions", "/v1/completions"]
    body: dict[str, Any]


class Proof(BaseModel):
    """What replays an answer. An error line has only the first fields."""

    version: int
    line: int
    request: StoredRequest | None = None
    seed: Any = None  # whatever the server accepted
    fingerprint: str | None = None
    digest: str | None = None
    tokens: Tokens = []


class StoredResponse(BaseModel):
    status_code: int
    request_id: str | None = None
    body: Any


class StoredError(BaseModel):
    code: str
    message: str
    line: int


class StoredResult(BaseModel):
    id: str = Field(default_factory=lambda: f"batch_req_{secrets.token_hex(12)}")
    custom_id: str | int | bool | None
    response: StoredResponse | None
    error: StoredError | None
    lockstep: Proof

    def encode(self) -> bytes:
        return orjson.dumps(self, default=vars, option=orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def decode(cls, text: str) -> "StoredResult":
        """Raises ValueError with the cause. Fields that a later release has added are ignored."""
        try:
            entry = orjson.loads(text)
        except orjson.JSONDecodeError:
            raise ValueError("it is not valid JSON") from None
        match entry:
            case {"lockstep": {"version": version}} if version != VERSION:
                raise ValueError(f"its format is version {version!r}, and this release reads {VERSION}; upgrade")
        try:
            return cls.model_validate(entry)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise ValueError(f"it is not a result of `lockstep run` (see `{field or 'lockstep'}`)") from None

    def is_for(self, request: BatchRequest | BadLine) -> bool:
        return (self.custom_id, self.lockstep.request) == (request.custom_id, _stored(request))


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
    """The reply answers `provable_body`. What only that asked for is taken out of it."""
    try:
        tokens = [_tokens_of(choice) for choice in reply["choices"]]
        proof = Proof(
            version=VERSION,
            line=request.line,
            request=_stored(request),
            seed=seed,
            fingerprint=reply.get("system_fingerprint"),
            tokens=tokens,
        )
        response = StoredResponse(status_code=200, request_id=reply.get("id"), body=reply)
    except (LookupError, TypeError, ValueError):
        raise ServerError("the server does not report token ids and logprobs as Lockstep does; check --url") from None
    proof.digest = digest(proof.tokens)
    for choice in reply["choices"]:
        if not request.body.get("return_token_ids"):
            del choice["token_ids"]
        if not _wants_logprobs(request):
            choice["logprobs"] = None
    return StoredResult(custom_id=request.custom_id, response=response, error=None, lockstep=proof)


def provable_body(request: BatchRequest, seed: Any) -> dict[str, Any]:
    """The request with a seed, asking for one whole reply with token ids and logprobs. None of that moves a token."""
    body = {name: value for name, value in request.body.items() if name not in ("stream", "stream_options")}
    if not _wants_logprobs(request):
        body["logprobs"] = True if request.url == CHAT else 0
    return body | {"seed": seed, "return_token_ids": True}


def digest(tokens: Tokens) -> str:
    """Over the float32 bits, so that it does not depend on how a number is printed."""
    hashed = hashlib.sha256()
    for choice in tokens:
        hashed.update(struct.pack("<I", len(choice)))
        for id, logprob, _ in choice:
            hashed.update(struct.pack("<if", -1 if id is None else id, -math.inf if logprob is None else logprob))
    return f"sha256:{hashed.hexdigest()}"


def _stored(request: BatchRequest | BadLine) -> StoredRequest | None:
    return StoredRequest.model_validate(vars(request)) if isinstance(request, BatchRequest) else None


def _wants_logprobs(request: BatchRequest) -> bool:
    given = request.body.get("logprobs")
    return given is not None and given is not False


def _tokens_of(choice: dict[str, Any]) -> list[Any]:
    ids, scores = choice["token_ids"], choice["logprobs"]
    if "content" in scores:
        texts, logprobs = ([entry[name] for entry in scores["content"]] for name in ("token", "logprob"))
    else:
        texts, logprobs = scores["tokens"], scores["token_logprobs"]
    return list(zip([None] * (len(texts) - len(ids)) + ids, logprobs, texts, strict=True))
