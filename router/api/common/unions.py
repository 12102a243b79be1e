"""Bodies that have one of several shapes."""

from typing import Any

from pydantic import Discriminator


def by_key(*keys: str) -> Discriminator:
    """Picks a union's branch by the first of these keys that a body has, so that errors are about that branch alone."""

    def choose(body: Any) -> str | None:
        return next((f"with {key}" for key in keys if key in body), None) if isinstance(body, dict) else None

    message = "One of these is required: " + ", ".join(f"`{key}`" for key in keys)
    return Discriminator(choose, custom_error_type="missing_key", custom_error_message=message)
