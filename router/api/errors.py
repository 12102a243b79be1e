"""The shapes in which each HTTP API sends an error."""

from collections.abc import Mapping

from lockstep.router.errors import ErrorBody, RequestError
from lockstep.router.http import sse
from lockstep.router.http.routes import ErrorShape


def _by_client(error: RequestError, headers: Mapping[str, str]) -> object:
    """TGI's clients call OpenAI's routes too, and need `error` to be a string. OpenAI's show it only if it is not."""
    return _as_object(error) if "OpenAI/" in headers.get("user-agent", "") else error.body()


def _as_object(error: RequestError) -> object:
    """The `openai` client reads only `error.message`, and huggingface_hub `error_type`."""
    details = {"message": error.body()["error"], "type": error.error_type, "http_status_code": error.status}
    return {"error": details, "error_type": error.error_type}


TGI_ERRORS = ErrorShape(body=_by_client, last_frames=lambda error: sse.frame(error.body()), schema=ErrorBody)
OPENAI_ERRORS = ErrorShape(
    body=_by_client, last_frames=lambda error: sse.frame(_as_object(error)) + sse.DONE, schema=ErrorBody
)
