"""Why a request failed. Each API turns these into its own statuses; the types and stems are TGI's."""

import logging
import re
from collections.abc import Mapping

from typing_extensions import TypedDict

log = logging.getLogger(__name__)


class ErrorBody(TypedDict):
    error: str
    error_type: str


class RequestError(Exception):
    status = 500
    error_type = "incomplete_generation"
    stem = ""
    code: str | None = None  # OpenAI's, where its clients act on one

    def __str__(self) -> str:
        return self.stem + super().__str__()

    def body(self) -> ErrorBody:
        # A message may quote half of a surrogate pair, which JSON encoders refuse.
        return {"error": str(self).encode(errors="backslashreplace").decode(), "error_type": self.error_type}


class HttpError(RequestError):
    """A refusal that only HTTP has."""

    def __init__(self, status: int, message: str, error_type: str = "validation") -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type


class InvalidRequest(RequestError):
    status, error_type, stem = 422, "validation", "Input validation error: "


class InvalidField(InvalidRequest):
    """From the checks that every API shares. They name fields as TGI does, and quote nothing that a client wrote."""

    def rename(self, names: Mapping[str, str]) -> None:
        self.args = (re.sub(r"(?<=`)\w+(?=`)", lambda name: names.get(name[0], name[0]), self.args[0]),)


class ContextLengthExceeded(InvalidField):
    """On this, an agent compacts its history and tries again."""

    code = "context_length_exceeded"


class UnknownModel(RequestError):
    status, error_type, code = 404, "not_found", "model_not_found"


class TemplateError(RequestError):
    status, error_type, stem = 422, "template_error", "Template error: "


class ToolError(RequestError):
    status, error_type, stem = 422, "tool_error", "Tool error: "


class GenerationError(RequestError):
    status, error_type, stem = 424, "generation", "Request failed during generation: "


class Overloaded(RequestError):
    status, error_type, stem = 429, "overloaded", "Model is overloaded"


class Unavailable(RequestError):
    """The server is draining, or has no live replica."""

    status, error_type = 503, "healthcheck"


def as_request_error(error: Exception) -> RequestError:
    """For a bug that should fail one request, and not the router."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed in the router", exc_info=error)
    return GenerationError(f"{type(error).__name__}: {error}")
