"""The tools of a request, and the names by which the model knows them."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from lockstep.router.api.common.content import Function
from lockstep.router.api.common.sampling import Name
from lockstep.router.api.responses.custom import CustomTool
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.http.bodies import Body, Items, optional

_DEFAULT_NAMESPACE = "functions"  # that of a tool which names none


def full_name(namespace: str | None, name: str) -> str:
    """Templates know no namespaces, so the model sees one as part of its tools' names."""
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class FunctionTool(Function):
    type: Literal["function"] = Field(description="A tool that the client runs.")


class SkippedTool(Body):
    type: str = Field(description="Any other kind, such as `web_search`. The model does not see it.")


def _by_type(*known: str) -> Discriminator:
    def choose(tool: Any) -> str | None:
        return (f"a {tool['type']}" if tool.get("type") in known else "other") if isinstance(tool, dict) else None

    return Discriminator(choose, custom_error_type="tool_type", custom_error_message="Input should be an object")


_Single = (
    Annotated[FunctionTool, Tag("a function")]
    | Annotated[CustomTool, Tag("a custom")]
    | Annotated[SkippedTool, Tag("other")]
)


class Namespace(Body):
    type: Literal["namespace"] = Field(description="A group of tools.")
    name: Name = Field(description="The model sees each tool as `name.tool`, unless this is `functions`.")
    description: str | None = optional("Not shown to the model.")
    tools: Items[Annotated[_Single, _by_type("function", "custom")]] = Field(description="The group's.")


AnyTool = Annotated[_Single | Annotated[Namespace, Tag("a namespace")], _by_type("function", "custom", "namespace")]


class CallableTool(NamedTuple):
    namespace: str | None
    tool: FunctionTool | CustomTool

    @property
    def name(self) -> str:
        return full_name(self.namespace, self.tool.name)

    def offered(self) -> OfferedTool:
        return self.tool.offered(full_name(self.namespace, ""))


def callable_tools(tools: Iterable[AnyTool]) -> Iterator[CallableTool]:
    for each in tools:
        namespace, group = (each.name, each.tools) if isinstance(each, Namespace) else (None, [each])
        yield from (CallableTool(namespace, tool) for tool in group if not isinstance(tool, SkippedTool))


def has_skipped(tool: AnyTool) -> bool:
    return any(isinstance(each, SkippedTool) for each in (tool.tools if isinstance(tool, Namespace) else [tool]))
