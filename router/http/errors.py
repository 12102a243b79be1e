"""Refusals that only HTTP has, and the one shape in which every error is sent."""

from typing_extensions import TypedDict

from lockstep.router.errors import RequestError


class ErrorBody(TypedDict):
    error: str
    error_type: str


class HttpError(RequestError):
    def __init__(self, status: int, message: str, error_type: str = "validation") -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type


def error_body(error: RequestError) -> ErrorBody:
    # A message may quote half of a surrogate pair, which JSON encoders refuse.
    return {"error": str(error).encode(errors="backslashreplace").decode(), "error_type": error.error_type}
