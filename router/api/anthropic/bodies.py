"""Anthropic's request bodies, and how they translate."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.anthropic.content import TextBlock, Turns, pieces
from lockstep.router.api.common.content import whole_turns
from lockstep.router.api.common.formats import schema_grammar
from lockstep.router.api.common.sampling import AtLeastOne, ChatFields, Count, Name
from lockstep.router.api.common.screening import Ignored
from lockstep.router.chat.conversation import Conversation, OfferedTool
from lockstep.router.http.bodies import Body, Items, JsonObject, optional
from lockstep.router.limits import MAX_MESSAGES, MAX_TOOLS
from lockstep.router.requests.request import Request


class ToolDefinition(Body):
    type: str | None = optional("`custom`. The model does not see any other kind, such as a web search.")
    name: Name | None = optional("Unique among the tools.")
    description: str | None = optional("Tells the model what the tool is for.")
    input_schema: JsonObject | None = optional("A JSON schema.")
    strict: bool | None = optional("Refuse a schema with keywords that cannot be enforced.")

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.name is None and self.type in (None, "custom"):
            raise ValueError("a tool needs a `name`")
        return self

    def offered(self) -> OfferedTool | None:
        if self.name is None or self.type not in (None, "custom"):
            return None
        schema, strict = self.input_schema, bool(self.strict)
        return OfferedTool(name=self.name, description=self.description, parameters=schema, strict=strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = Field(description="`any` is one call or more; `tool` is `name`.")
    name: str | None = optional("Of one of `tools`.")
    disable_parallel_tool_use: bool | None = optional("A reply has one call at most.")

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("type `tool` needs a `name`")
        return self


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = Field(description="All but the last allow it.")
    budget_tokens: Count | None = optional("Close the thought after this many tokens.")


class OutputFormat(Body):
    type: Literal["json_schema"] = Field(description="The only kind.")
    json_schema: JsonObject = Field(alias="schema", description="The text is JSON that fits this.")


class OutputConfig(Body):
    effort: str | None = optional("The template's `reasoning_effort`.")
    format: OutputFormat | None = optional("Structured output.")


class MessagesRequest(ChatFields):
    refused: ClassVar[dict[str, str]] = {
        **ChatFields.refused,
        **dict.fromkeys(("container", "mcp_servers"), "the server runs no tools; offer them in `tools`"),
    }

    messages: Turns = Field(
        min_length=1, max_length=MAX_MESSAGES, description="The conversation. A final assistant message is continued."
    )
    system: str | Items[TextBlock] | None = optional("A system message, before `messages`.")
    max_tokens: AtLeastOne | None = optional("Thinking included. All that fits if unset.")
    stop_sequences: Items[str] | None = optional("The text ends before the first of these.")
    tools: Items[ToolDefinition] | None = optional("What the model may call.", max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = optional("`auto` if unset.")
    thinking: Thinking | None = optional("If unset, the model thinks if its template does by default.")
    output_config: OutputConfig | None = optional("The form of the answer.")
    output_format: OutputFormat | None = optional("The older form of `output_config.format`.")

    context_management: Ignored = None

    def ignored(self) -> list[str]:
        skipped = [f"tools[{index}]" for index, tool in enumerate(self.tools or ()) if not tool.offered()]
        return super().ignored() + skipped

    def to_request(self, settings: RouterSettings) -> Request:
        """All but the prompt."""
        form = (self.output_config and self.output_config.format) or self.output_format
        return replace(
            self._sampled(settings, self.max_tokens),
            stop=tuple(filter(None, self.stop_sequences or ())),
            grammar=schema_grammar(form.json_schema) if form else None,
        )

    def to_conversation(self) -> Conversation:
        choice, thinking = self.tool_choice or ToolChoice(type="auto"), self.thinking
        thinks = thinking and thinking.type != "disabled"
        effort = self.output_config.effort if self.output_config else None
        return Conversation(
            messages=whole_turns(pieces(self.system, self.messages)),
            tools=[] if choice.type == "none" else [each for tool in self.tools or () if (each := tool.offered())],
            must_call=str(choice.name) if choice.type == "tool" else choice.type == "any",
            parallel_calls=not choice.disable_parallel_tool_use,
            template_variables=({"enable_thinking": True} if thinks else {}) | (self.chat_template_kwargs or {}),
            date=self.template_date,
            separate_reasoning=self.separate_reasoning,
            reasoning_effort="none" if thinking and not thinks else effort,
            reasoning_budget=thinking.budget_tokens if thinking and thinks else None,
        )
