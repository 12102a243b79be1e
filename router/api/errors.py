"""The shapes in which each HTTP API sends an error."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from typing_extensions import TypedDict

from lockstep.router.errors import ContextLengthExceeded, ErrorBody, RequestError
from lockstep.router.http import sse
from lockstep.router.http.routes import ErrorShape

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Cause(TypedDict):
    type: str
    message: str


class OpenAIError(Cause):
    code: str | None
    param: None


class OpenAIErrorBody(TypedDict):
    error: OpenAIError


class AnthropicErrorBody(TypedDict):
    type: Literal["error"]
    error: Cause


def openai_error(error: RequestError) -> OpenAIError:
    kind = "server_error" if error.status in (424, 500, 503) else "invalid_request_error"
    code = error.code or ("rate_limit_exceeded" if error.status == 429 else error.error_type)
    return {"type": kind, "message": error.body()["error"], "code": code, "param": None}


def _for_anthropic(error: RequestError) -> AnthropicErrorBody:
    """Its agents know by these first words that they must compact their history."""
    stem = "prompt is too long: " if isinstance(error, ContextLengthExceeded) else ""
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": stem + error.body()["error"]}}


def is_from_openai_sdk(headers: Mapping[str, str]) -> bool:
    """Libraries built on OpenAI's clients replace the user agent, but leave the headers of the clients' generator."""
    return "OpenAI/" in headers.get("user-agent", "") or "x-stainless-lang" in headers


def _by_client(error: RequestError, headers: Mapping[str, str]) -> object:
    """TGI's clients call OpenAI's routes too, and need `error` to be a string. OpenAI's show it only if it is not."""
    return _as_object(error) if is_from_openai_sdk(headers) else error.body()


def _as_object(error: RequestError) -> object:
    """The `openai` client reads only `error.message`, and huggingface_hub `error_type`."""
    details = {"message": error.body()["error"], "type": error.error_type, "http_status_code": error.status}
    if error.code:
        details["code"] = error.code
    return {"error": details, "error_type": error.error_type}


# What the other APIs call TGI's fields. Where a body sets two of them, the first is the one that counts.
_FIELD_NAMES = {
    "inputs": ("messages", "input", "prompt", "token_ids"),
    "max_new_tokens": ("max_completion_tokens", "max_tokens", "max_output_tokens"),
    "stop": ("stop_sequences",),
    "truncate": ("truncate_prompt_tokens",),
    "top_n_tokens": ("top_logprobs", "logprobs", "prompt_logprobs"),
    "grammar": (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "response_format"),
        *("json_schema", "output_format", "output_config", "text", "tools"),
    ),
}

TGI_ERRORS = ErrorShape(body=_by_client, last_frames=lambda error: sse.frame(error.body()), schema=ErrorBody)
OPENAI_ERRORS = ErrorShape(
    body=_by_client,
    last_frames=lambda error: sse.frame(_as_object(error)) + sse.DONE,
    schema=ErrorBody,
    field_names=_FIELD_NAMES,
)
# TGI has neither of these routes, so they give the statuses that their own clients act on: no retry, and a retry.
_SDK_STATUSES = {422: 400, 424: 500}
RESPONSES_ERRORS = ErrorShape(
    body=lambda error, _: {"error": openai_error(error)},
    last_frames=OPENAI_ERRORS.last_frames,
    schema=OpenAIErrorBody,
    statuses=_SDK_STATUSES,
    field_names=_FIELD_NAMES,
)
ANTHROPIC_ERRORS = ErrorShape(
    body=lambda error, _: _for_anthropic(error),
    last_frames=lambda error: b"".join(sse.named_frame_parts({**_for_anthropic(error)})),
    schema=AnthropicErrorBody,
    statuses=_SDK_STATUSES,
    field_names=_FIELD_NAMES,
)

_POOLING_FIELD_NAMES = {
    "inputs": ("input", "texts", "documents"),
    "prompt": ("instruction",),
    "truncate_to": ("truncate_prompt_tokens",),
    "truncate_second_to": ("max_tokens_per_doc",),
}
POOLING_ERRORS = replace(TGI_ERRORS, field_names=_POOLING_FIELD_NAMES)
EMBEDDINGS_ERRORS = replace(RESPONSES_ERRORS, field_names=_POOLING_FIELD_NAMES)
