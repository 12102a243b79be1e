"""Fields of other servers that this one does not have: refused if they would change the answer, and else named."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from lockstep.router.http.bodies import Body

Ignored = Annotated[Any, Field(description="Has no effect here, which the header `x-ignored-fields` says.")]


class ScreenedBody(Body):
    refused: ClassVar[dict[str, str]] = {}  # each with its remedy

    @model_validator(mode="before")
    @classmethod
    def _has_none_refused(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name, remedy in cls.refused.items():
                if data.get(name):
                    raise ValueError(f"`{name}` is not supported: {remedy}")
        return data

    def ignored(self) -> list[str]:
        """The fields that ask for something and get nothing."""
        fields = type(self).model_fields
        return sorted(name for name in self.model_fields_set if fields[name].annotation is Any and getattr(self, name))
