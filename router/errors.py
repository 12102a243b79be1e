"""Why a request failed. Each API turns these into its own statuses; the types and stems are TGI's."""


class RequestError(Exception):
    status = 500
    error_type = "incomplete_generation"
    stem = ""

    def __str__(self) -> str:
        return self.stem + super().__str__()


class InvalidRequest(RequestError):
    status, error_type, stem = 422, "validation", "Input validation error: "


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
