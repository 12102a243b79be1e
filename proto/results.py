"""The stored format of a result, which docs/batch.md describes. Files that a release has written must stay readable."""

import datetime
import hashlib
import json
import math
import secrets
import struct
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

VERSION = 2
LINE_START = '{"id":"batch_req_'
PROOF_MEMBER = "lockstep"  # of a reply to a request with `return_proof`
LIST_MEMBER = "list"  # beside it, a reply to a pooling route that is otherwise a bare list
RECORDING_GLOB = "lockstep-record-*.jsonl"  # in the folder of --record. The names sort by when each was begun

# What is drawn at random, read from the clock or decided by the prefix cache. `*` is every item of a list.
VOLATILE = (
    "id",
    "response.request_id",
    "response.body.id",
    "response.body.request_id",
    "response.body.created",
    "response.body.created_at",
    "response.body.completed_at",
    "response.body.choices.*.message.tool_calls.*.id",
    "response.body.output.*.id",
    "response.body.output.*.call_id",
    "response.body.content.*.id",
    "response.body.usage.prompt_tokens_details.cached_tokens",
    "response.body.usage.input_tokens_details.cached_tokens",
)

Entry = dict[str, Any]  # a line as plain JSON, with every member that it has
PoolingUrl = Literal["/v1/embeddings", "/embed", "/similarity", "/rerank", "/v1/rerank", "/v2/rerank", "/predict"]
Url = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate", PoolingUrl]
GrpcUrl = Literal["/lockstep.v1.TextGeneration/Generate", "/generate.v3.TextGenerationService/Prefill"]
RecordedUrl = Literal["/", "/generate_stream", "/invocations", "/vertex", "/inference/v1/generate", GrpcUrl]  # only
Ending = Literal["finished", "cut", "failed"]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Logprob = Annotated[float, Field(ge=-3.4028235e38, le=3.4028235e38)]
Tokens = list[list[tuple[TokenId | None, Logprob | None, str]]]  # for each choice; in version 1, a prompt's have no id


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class StoredRequest(_Part):
    url: Url | RecordedUrl
    body: dict[str, Any]  # a gRPC message is in protobuf's JSON, with the fields' own names


class Replay(_Part):
    """What the server would otherwise draw or read from the clock, so that a request can be replayed as it was sent.

    An HTTP reply to it has its proof, as with `return_proof`.
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    seeds: list[Annotated[int, Field(ge=0, lt=2**64)]] = []  # for each prompt; one that has its own keeps that
    template_date: datetime.date | None = None  # likewise
    max_tokens: list[Annotated[int, Field(ge=1)] | None] = []  # for each choice: it ends there, as at its own limit


class Recording(_Part):
    """What a line of --record has beyond one of `lockstep run`. A reply's proof has the last three members too."""

    time: str  # when the call ended, in ISO 8601
    ending: Ending  # of the call: the client had it all, or left, or was sent an error
    error: str | None  # the message, if it failed
    streamed: bool  # then the line has no `response`, and its tokens are those that were handed to the connection
    prompt_seeds: list[int]  # for each prompt
    texts: list[str]  # for each choice, what its tokens released, before any parsing into thoughts and calls
    finish_reasons: list[str | None]  # for each choice; None where it was cut short
    images: dict[str, str]  # a digest of the pixels of each that was fetched, by the field that has its URL


class Proof(_Part):
    """What replays an answer. An error line has only the first three fields, and the checksum."""

    version: int
    line: int
    request: StoredRequest | None = None
    seed: StrictInt | None = None
    seeds: list[int | None] = []
    template_date: str | None = None
    release: str | None = None
    commit: str | None = None
    fingerprint: str | None = None
    identity: dict[str, str] = {}  # the parts of the fingerprint
    digest: str | None = None
    tokens: Tokens = []
    recording: Recording | None = None  # left out of a line where it is None


class StoredResponse(_Part):
    status_code: int
    request_id: str | None = None
    body: Any


class StoredError(_Part):
    code: str
    message: str
    line: int


class StoredResult(_Part):
    id: str = Field(default_factory=lambda: f"batch_req_{secrets.token_hex(12)}")
    custom_id: str | int | bool | None
    response: StoredResponse | None
    error: StoredError | None
    lockstep: Proof

    def entry(self) -> Entry:
        entry: Entry = json.loads(json.dumps(self, default=vars))
        if not self.lockstep.recording:
            del entry["lockstep"]["recording"]
        return entry

    def encode(self) -> bytes:
        entry = self.entry()
        entry["lockstep"]["checksum"] = checksum(entry)
        # Not orjson: a model may write a number of any length in a call's `input`.
        line = json.dumps(entry, ensure_ascii=False, separators=(",", ":"))
        return f"{line}\n".encode(errors="backslashreplace")

    @classmethod
    def of(cls, entry: Any) -> Self:
        """Raises ValueError with the cause."""
        match entry:
            case {"lockstep": {"version": version}} if version not in range(1, VERSION + 1):
                raise ValueError(f"its format is version {version!r}, and this release reads 1 to {VERSION}; upgrade")
        try:
            return cls.model_validate(entry)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise ValueError(f"it is not a result of `lockstep run` (see `{field or 'lockstep'}`)") from None


def record_queue_bytes(payload_limit: int) -> int:
    """What the router may keep of the calls that --record has yet to write. One may take half of it."""
    return max(32 << 20, 3 * payload_limit)


def record_helper_bytes(payload_limit: int) -> int:
    """What the helper that makes lines of them may allocate."""
    return (128 << 20) + 8 * payload_limit


def record_bytes(payload_limit: int) -> int:
    """All that --record takes: those two, the copies of a call on its way to the helper, and the helper's Python."""
    return record_queue_bytes(payload_limit) * 2 + record_helper_bytes(payload_limit) + (64 << 20)


def parse(text: str) -> Any:
    """Raises ValueError with the cause."""
    try:
        return json.loads(text.encode().decode(), object_pairs_hook=_each_name_once)
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise ValueError("it is not valid JSON") from None


def digest(tokens: Tokens) -> str:
    """Over the float32 bits, so that it does not depend on how a number is printed."""
    hashed = hashlib.sha256()
    for choice in tokens:
        hashed.update(struct.pack("<I", len(choice)))
        for id, logprob, _ in choice:
            hashed.update(struct.pack("<if", -1 if id is None else id, -math.inf if logprob is None else logprob))
    return f"sha256:{hashed.hexdigest()}"


def checksum(entry: Entry) -> str:
    """Shows an edit to what no replay can confirm, such as `custom_id`. It has no secret, so it is no signature."""
    text = json.dumps(stable(entry), sort_keys=True, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def stable(entry: Entry) -> Entry:
    """A copy without the checksum and the volatile members. Its whole numbers are integers, as jq would write them."""
    copy = json.loads(json.dumps(entry), parse_float=_number)
    for path in (*VOLATILE, "lockstep.checksum"):
        remove(copy, *path.split("."))
    match copy:  # Anthropic's API splits the prompt's count by what was cached
        case {"response": {"body": {"usage": {"input_tokens": new, "cache_read_input_tokens": cached} as usage}}} if (
            type(new) is type(cached) is int
        ):
            usage.update(input_tokens=new + cached, cache_read_input_tokens=0)
    return copy


def remove(value: Any, name: str, *rest: str) -> None:
    if name == "*" and isinstance(value, list):
        for item in value:
            remove(item, *rest)
    elif name != "*" and isinstance(value, dict) and name in value:
        if rest:
            remove(value[name], *rest)
        else:
            del value[name]


def _number(text: str) -> int | float:
    return int(value) if (value := float(text)).is_integer() else value


def _each_name_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Readers disagree on which of two values counts."""
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object in it has two members of one name")
    return members
