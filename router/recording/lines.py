"""From a call to its stored line."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

from google.protobuf import descriptor_pool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from lockstep.proto import generate_pb2, lockstep_pb2  # noqa: F401 (they fill the descriptor pool)
from lockstep.proto.results import PROOF_MEMBER, VERSION, GrpcUrl, StoredResult, Tokens, digest, remove
from lockstep.router.recording.call import Call, Sent

# Secrets that a body may have beside its headers' key. None can change an answer.
_SECRETS = (
    *(
        f"{place}{name}"
        for place in ("", "parameters.", "sampling_params.", "instances.*.", "instances.*.parameters.", "extra_body.")
        for name in ("cache_salt", "api_key")
    ),
    "tools.*.authorization",
    "tools.*.headers",
)


def line(call: Call, token_texts: Mapping[int, str]) -> bytes:
    tokens: Tokens = [
        list(zip(each.ids, each.logprobs, map(token_texts.__getitem__, each.ids), strict=True)) for each in call.choices
    ]
    recording = {
        "time": datetime.fromtimestamp(call.ended_at, UTC).isoformat(timespec="milliseconds"),
        "ending": call.ending,
        "error": call.error,
        "streamed": call.streamed,
        "prompt_seeds": call.prompt_seeds,
        "texts": [each.text for each in call.choices],
        "finish_reasons": [each.finish_reason for each in call.choices],
        "images": call.images,
    }
    proof = {
        "version": VERSION,
        "line": 0,
        "request": {"url": call.request.url, "body": _body(call.request)},
        "seed": call.seed,
        "seeds": [each.seed for each in call.choices],
        "template_date": call.template_date,
        **call.provenance,
        "digest": digest(tokens),
        "recording": recording,
    }
    result = StoredResult.of({"custom_id": call.id, "response": _response(call), "error": None, "lockstep": proof})
    result.lockstep.tokens = tokens  # the server's own need no checking
    return result.encode()


def _body(request: Sent) -> dict[str, Any]:
    if request.is_protobuf:
        method = descriptor_pool.Default().FindMethodByName(request.url[1:].replace("/", "."))
        message = GetMessageClass(method.input_type).FromString(bytes(request.body))
        body: dict[str, Any] = MessageToDict(message, preserving_proto_field_name=True)
        body.pop("cached_batch", None)  # those requests have a line of their own
    else:
        body = json.loads(request.body)
    return _without_secrets(body)


def _response(call: Call) -> dict[str, Any] | None:
    if not call.reply or call.request.url in get_args(GrpcUrl):
        return None
    body = json.loads(b"".join(call.reply))
    for each in body if isinstance(body, list) else [body]:  # TGI's `/` has its one reply in a list
        _without_secrets(each).pop(PROOF_MEMBER, None)  # the Responses API repeats the tools
    return {"status_code": 200, "request_id": body.get("id") if isinstance(body, dict) else None, "body": body}


def _without_secrets(body: dict[str, Any]) -> dict[str, Any]:
    for path in _SECRETS:
        remove(body, *path.split("."))
    return body
