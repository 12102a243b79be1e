"""The body of a request for a response."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.content import Function, whole_turns
from lockstep.router.api.common.formats import schema_grammar
from lockstep.router.api.common.sampling import AtLeastOne, ChatFields, Count, Ignored, Name, checked_top_n
from lockstep.router.api.responses.items import InputMessage, Item, pieces, tool_prefix
from lockstep.router.chat.conversation import Conversation
from lockstep.router.http.bodies import Body, Items, JsonObject, optional
from lockstep.router.limits import MAX_MESSAGES, MAX_TOOLS
from lockstep.router.requests.request import Request


class FunctionTool(Function):
    type: Literal["function"] = Field(description="A tool that the client runs.")


class SkippedTool(Body):
    type: str = Field(description="Any other kind, such as `web_search`. The model does not see it.")


def _by_type(*known: str) -> Discriminator:
    def choose(tool: Any) -> str | None:
        return (f"a {tool['type']}" if tool.get("type") in known else "other") if isinstance(tool, dict) else None

    return Discriminator(choose, custom_error_type="tool_type", custom_error_message="Input should be an object")


_Function = Annotated[FunctionTool, Tag("a function")]
_Skipped = Annotated[SkippedTool, Tag("other")]


class Namespace(Body):
    type: Literal["namespace"] = Field(description="A group of tools.")
    name: Name = Field(description="The model sees each tool as `name.tool`.")
    description: str | None = optional("Not shown to the model.")
    tools: Items[Annotated[_Function | _Skipped, _by_type("function")]] = Field(description="The group's.")


AnyTool = Annotated[_Function | Annotated[Namespace, Tag("a namespace")] | _Skipped, _by_type("function", "namespace")]


class ChosenFunction(Body):
    type: Literal["function"] = Field(description="No other kind of tool can be chosen.")
    name: str = Field(description="Of one of `tools`.")
    namespace: Name | None = optional("Of the tool, if it is in one.")

    @property
    def full_name(self) -> str:
        return tool_prefix(self.namespace) + self.name


class ChosenFunctions(Body):
    type: Literal["allowed_tools"] = Field(description="The prompt still lists every tool, and so stays in the cache.")
    mode: Literal["auto", "required"] = Field("auto", description="Whether the reply may be text.")
    tools: Items[ChosenFunction] = Field(description="Those that may be called.")


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = Field(description="What the text must be.")
    name: str | None = optional("Echoed.")
    description: str | None = optional("Echoed. The model does not see the format.")
    json_schema: JsonObject | None = optional("A JSON schema.", alias="schema")
    strict: bool | None = optional("Refuse a schema with keywords that cannot be enforced.")


class TextOptions(Body):
    format: TextFormat | None = optional("Structured output.")
    verbosity: str | None = optional("For templates that take it.")


class ReasoningOptions(Body):
    effort: str | None = optional("For the template. `none` asks for no thought.")


class ResponseRequest(ChatFields):
    refused: ClassVar[dict[str, str]] = {
        **ChatFields.refused,
        "previous_response_id": "nothing is stored, so send the whole conversation in `input`",
        "conversation": "nothing is stored, so send the whole conversation in `input`",
        "prompt": "nothing is stored, so send `instructions` and `input`",
        "background": "wait for the response, or stream it",
    }

    input: str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)] = Field(description="A question, or items.")
    instructions: str | None = optional("A system message, before `input`.")
    max_output_tokens: AtLeastOne | None = optional("Reasoning included. All that fits if unset.")
    text: TextOptions | None = optional("The form of the answer.")
    tools: Items[AnyTool] | None = optional("What the model may call.", max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction | ChosenFunctions | None = optional("Or a tool.")
    parallel_tool_calls: bool | None = optional("If false, a reply has one call at most.")
    reasoning: ReasoningOptions | None = optional("For models that think.")
    thinking_token_budget: Count | None = optional("Close the thought after this many tokens.")
    include: Items[str] | None = optional("`message.output_text.logprobs` reports logprobs.")
    top_logprobs: Count | None = optional("Report logprobs, with this many alternatives.")
    truncation: Literal["auto", "disabled"] | None = optional("Either way, an input that is too long is refused.")
    metadata: dict[str, str] | None = optional("Echoed.")
    safety_identifier: str | None = optional("Echoed.")
    prompt_cache_key: str | None = optional("Echoed. The prefix cache needs no key.")

    context_management: Ignored = None

    @property
    def with_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    def functions(self) -> list[tuple[str | None, FunctionTool]]:
        """Each with its namespace."""
        groups = [
            (each.name, each.tools) if isinstance(each, Namespace) else (None, [each]) for each in self.tools or ()
        ]
        return [(name, tool) for name, group in groups for tool in group if isinstance(tool, FunctionTool)]

    def ignored(self) -> list[str]:
        skipped = [
            f"tools[{index}]"
            for index, tool in enumerate(self.tools or ())
            if any(isinstance(each, SkippedTool) for each in (tool.tools if isinstance(tool, Namespace) else [tool]))
        ]
        return super().ignored() + skipped + ["truncation"] * (self.truncation == "auto")

    def to_request(self, settings: RouterSettings) -> Request:
        """All but the prompt."""
        top_n = checked_top_n("top_logprobs", self.top_logprobs, settings)
        request = self._sampled(settings, self.max_output_tokens, top_n)
        form = self.text and self.text.format
        if form and form.type != "text":
            return replace(request, grammar=schema_grammar(form.json_schema, form.strict))
        return request

    def to_conversation(self) -> Conversation:
        items = [InputMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        variables: dict[str, Any] = {"verbosity": self.text.verbosity} if self.text and self.text.verbosity else {}
        if items and getattr(items[-1], "status", None) not in ("incomplete", "in_progress"):
            variables["add_generation_prompt"] = True
        choice = self.tool_choice
        mode = choice.mode if isinstance(choice, ChosenFunctions) else choice
        return Conversation(
            messages=whole_turns(pieces(self.instructions, items)),
            tools=[] if mode == "none" else [tool.offered(tool_prefix(name)) for name, tool in self.functions()],
            must_call=mode.full_name if isinstance(mode, ChosenFunction) else mode == "required",
            allowed_tools=[tool.full_name for tool in choice.tools] if isinstance(choice, ChosenFunctions) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            template_variables=variables | (self.chat_template_kwargs or {}),
            date=self.template_date,
            separate_reasoning=self.separate_reasoning,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            reasoning_budget=self.thinking_token_budget,
        )
