"""Reading request bodies, within a limit for each and a limit for all that are in flight at once."""

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from lockstep.router import limits
from lockstep.router.http.errors import HttpError


class UploadBudget:
    def __init__(self, payload_limit: int) -> None:
        self.payload_limit = payload_limit
        self.total_bytes = max(limits.MAX_BODY_BYTES_IN_FLIGHT, 4 * payload_limit)
        self.held_bytes = 0


class Upload:
    """One body. It counts from its arrival until `release`, when it has been parsed.

    Bytes count as they come, not as they are announced, so a header alone reserves nothing. Small bodies do not count:
    the number of connections bounds them, and ordinary requests go on while large ones are refused.
    """

    def __init__(self, budget: UploadBudget) -> None:
        self._budget = budget
        self._held_bytes = 0

    async def read(self, request: web.BaseRequest) -> bytes:
        _check_media_type(request)
        self._check_size(request.content_length or 0)
        if request.version == HttpVersion11 and request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # the answer itself has not begun
        body = bytearray()
        try:
            while chunk := await request.content.readany():
                body += chunk
                self._check_size(len(body))
                self._hold(max(len(body) - limits.SMALL_BODY_BYTES, 0))
        except (web.RequestPayloadError, HttpProcessingError):
            raise HttpError(400, "The body's chunked encoding is not valid") from None
        return bytes(body)

    def release(self) -> None:
        self._hold(0)

    def _check_size(self, size: int) -> None:
        if size > self._budget.payload_limit:
            raise HttpError(413, f"The body must be at most {self._budget.payload_limit} bytes (--payload-limit)")

    def _hold(self, size: int) -> None:
        budget = self._budget
        held = budget.held_bytes + size - self._held_bytes
        if held > budget.total_bytes:
            message = f"Model is overloaded: the bodies in flight have reached their limit, {budget.total_bytes} bytes"
            raise HttpError(429, message, "overloaded")
        budget.held_bytes, self._held_bytes = held, size


def _check_media_type(request: web.BaseRequest) -> None:
    # A browser sends other types from any page without asking first, which would get round the allowed origins.
    media_type = request.content_type
    if media_type != "application/json" and not (
        media_type.startswith("application/") and media_type.endswith("+json")
    ):
        raise HttpError(415, "The request needs the header `Content-Type: application/json`")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "The body must not be compressed")
