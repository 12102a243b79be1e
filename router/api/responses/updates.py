"""The items of `input` that change a request's settings from there on."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from lockstep.router.api.responses.options import ReasoningOptions, TextOptions
from lockstep.router.api.responses.tools import AnyTool, CallableTool, callable_tools, full_name
from lockstep.router.errors import ToolError
from lockstep.router.http.bodies import Body, Items, optional
from lockstep.router.limits import MAX_TOOLS


class AddedTools(Body):
    type: Literal["additional_tools", "tool_search_output"] = Field(description="Adds to the request's `tools`.")
    tools: Items[AnyTool] = Field(max_length=MAX_TOOLS, description="Each replaces an earlier one of its name.")


class NamedTool(Body):
    type: str = Field(description="`namespace` names all the tools in one.")
    name: str | None = optional("Of the tool or the namespace.")
    namespace: str | None = optional("Of the tool, if it is in one.")


class ToolEntry(Body):
    definition: AnyTool | None = optional("A new tool.")
    reference: NamedTool | None = optional("One that was defined earlier.")


class ToolChanges(Body):
    add: Items[ToolEntry] | None = optional("Tools to offer too.")
    remove: Items[NamedTool] | None = optional("Tools to offer no longer.")
    replace: Items[ToolEntry] | None = optional("All the tools to offer.")


class ConfigurationUpdate(Body):
    type: Literal["configuration_update"] = Field(description="Each setting holds until a later update changes it.")
    reasoning: ReasoningOptions | None = optional("As in the request.")
    text: TextOptions | None = optional("Its `format`, as in the request.")
    tools: ToolChanges | None = optional("Changes to the tools.")


def updated_tools(first: list[CallableTool], items: Iterable[object]) -> list[CallableTool]:
    """Those of the request, once the items have changed them."""
    if len({tool.name for tool in first}) < len(first):
        raise ToolError("two of `tools` have the same name")
    toolbox = _Toolbox(first)
    for item in items:
        if isinstance(item, AddedTools):
            toolbox.define(callable_tools(item.tools))
        elif isinstance(item, ConfigurationUpdate) and item.tools:
            toolbox.change(item.tools)
    return list(toolbox.offered.values())


class _Toolbox:
    def __init__(self, first: list[CallableTool]) -> None:
        self.offered: dict[str, CallableTool] = {}
        self._defined: dict[str, CallableTool] = {}
        self._namespaces: dict[str | None, dict[str, CallableTool]] = {}
        self.define(first)

    def define(self, tools: Iterable[CallableTool]) -> None:
        for tool in tools:
            self.offered[tool.name] = self._defined[tool.name] = tool
            self._namespaces.setdefault(tool.namespace, {})[tool.name] = tool
        if len(self._defined) > MAX_TOOLS:
            raise ToolError(f"`tools` and `input` must define at most {MAX_TOOLS} tools")

    def change(self, changes: ToolChanges) -> None:
        if changes.replace is not None:
            self.offered.clear()
        for named in changes.remove or ():
            for name in self.offered.keys() & self._find(named).keys():
                del self.offered[name]
        for entry in (*(changes.replace or ()), *(changes.add or ())):
            if entry.definition:
                self.define(callable_tools([entry.definition]))
            elif entry.reference:
                self.offered |= self._find(entry.reference)

    def _find(self, named: NamedTool) -> dict[str, CallableTool]:
        if named.type == "namespace":
            return self._namespaces.get(named.name or "", {})
        name = full_name(named.namespace, named.name or "")
        return {name: self._defined[name]} if name in self._defined else {}
