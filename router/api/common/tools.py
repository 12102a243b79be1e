"""A function that a request offers to the model."""

from pydantic import AliasChoices, Field

from lockstep.router.api.common.sampling import Name
from lockstep.router.chat.tools import OfferedTool
from lockstep.router.http.bodies import Body, JsonObject, optional


class Function(Body):
    name: Name = Field(description="Unique among the tools.")
    description: str | None = optional("Tells the model what the tool is for.")
    parameters: JsonObject | None = optional("A JSON schema.", validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = optional("Refuse a schema with keywords that cannot be enforced.")

    def offered(self, prefix: str = "") -> OfferedTool:
        return OfferedTool(
            name=prefix + self.name, description=self.description, parameters=self.parameters, strict=bool(self.strict)
        )
