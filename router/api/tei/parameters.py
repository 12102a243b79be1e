"""Hugging Face's clients put a task's options in `parameters`, where TEI has most of them beside `inputs`."""

from typing import Any

from pydantic import ValidatorFunctionWrapHandler, model_validator

from lockstep.router.api.kinds import Served
from lockstep.router.http.bodies import Body, JsonObject, optional

_OF_GENERATION = {"max_new_tokens", "do_sample", "temperature", "top_p", "stop", "details", "return_full_text"}


class WithParameters(Body):
    parameters: JsonObject | None = optional("Any of the other options may be given in here.")
    stream: bool | None = optional("Refused if true: this model does not generate.")

    @model_validator(mode="wrap")
    @classmethod
    def _lift(cls, data: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        match data:
            case {"parameters": dict(parameters)}:
                return validate(parameters | data)
        return validate(data)

    def check_not_generating(self, served: Served) -> None:
        """TGI's clients post to the root too, with a body of the same shape."""
        if self.stream or not _OF_GENERATION.isdisjoint(self.parameters or ()):
            raise served.refusal("a request to generate")
