"""The body of a request for a response."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.content import whole_turns
from lockstep.router.api.common.formats import schema_grammar
from lockstep.router.api.common.sampling import AtLeastOne, ChatFields, Count, Name, checked_top_n
from lockstep.router.api.common.screening import Ignored
from lockstep.router.api.common.unreadable import SCREENED
from lockstep.router.api.responses.custom import CustomTool
from lockstep.router.api.responses.items import Compaction, InputMessage, Item, SkippedItem, pieces
from lockstep.router.api.responses.options import ReasoningOptions, TextOptions
from lockstep.router.api.responses.tools import AnyTool, CallableTool, callable_tools, full_name, has_skipped
from lockstep.router.api.responses.updates import AddedTools, ConfigurationUpdate, updated_tools
from lockstep.router.chat.conversation import Conversation, OfferedTool
from lockstep.router.errors import InvalidRequest, ToolError
from lockstep.router.http.bodies import Body, Items, optional
from lockstep.router.limits import MAX_CUSTOM_GRAMMAR_CHARS, MAX_MESSAGES, MAX_TOOLS
from lockstep.router.requests.request import Request


class ChosenFunction(Body):
    type: Literal["function", "custom"] = Field(description="No other kind of tool can be chosen.")
    name: str = Field(description="Of one of `tools`.")
    namespace: Name | None = optional("Of the tool, if it is in one.")

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


class ChosenFunctions(Body):
    type: Literal["allowed_tools"] = Field(description="The prompt still lists every tool, and so stays in the cache.")
    mode: Literal["auto", "required"] = Field("auto", description="Whether the reply may be text.")
    tools: Items[ChosenFunction] = Field(description="Those that may be called.")


class ResponseRequest(ChatFields):
    refused: ClassVar[dict[str, str]] = {
        **ChatFields.refused,
        "previous_response_id": "nothing is stored, so send the whole conversation in `input`",
        "conversation": "nothing is stored, so send the whole conversation in `input`",
        "prompt": "nothing is stored, so send `instructions` and `input`",
        "background": "wait for the response, or stream it",
    }

    input: Annotated[str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)], SCREENED] = Field(
        description="A question, or items."
    )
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

    @model_validator(mode="after")
    def _take_updates(self) -> Self:
        for update in (item for item in self.items if isinstance(item, ConfigurationUpdate)):
            if update.reasoning and update.reasoning.effort:
                self.reasoning = update.reasoning
            if update.text and update.text.format:
                self.text = (self.text or update.text).model_copy(update={"format": update.text.format})
        return self

    @property
    def with_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    @property
    def items(self) -> list[Item]:
        return [InputMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def all_tools(self) -> list[CallableTool]:
        return updated_tools(list(callable_tools(self.tools or ())), self.items)

    def ignored(self) -> list[str]:
        tools = [f"tools[{index}]" for index, tool in enumerate(self.tools or ()) if has_skipped(tool)]
        items = []
        for index, item in enumerate(self.items):
            if isinstance(item, SkippedItem | Compaction):
                items.append(f"input[{index}]")
            elif isinstance(item, AddedTools):
                items += [f"input[{index}].tools[{at}]" for at, tool in enumerate(item.tools) if has_skipped(tool)]
        return super().ignored() + tools + ["truncation"] * (self.truncation == "auto") + items

    def to_request(self, settings: RouterSettings) -> Request:
        """All but the prompt."""
        top_n = checked_top_n("top_logprobs", self.top_logprobs, settings)
        request = self._sampled(settings, self.max_output_tokens, top_n)
        form = self.text and self.text.format
        if form and form.type != "text":
            return replace(request, grammar=schema_grammar(form.json_schema, form.strict))
        return request

    def to_conversation(self) -> Conversation:
        items = self.items
        if items and items[-1].type == "compaction_trigger":
            raise InvalidRequest("`compaction_trigger` is not supported: ask the model for a summary in a message")
        variables: dict[str, Any] = {"verbosity": self.text.verbosity} if self.text and self.text.verbosity else {}
        if items and getattr(items[-1], "status", None) not in ("incomplete", "in_progress"):
            variables["add_generation_prompt"] = True
        choice = self.tool_choice
        mode = choice.mode if isinstance(choice, ChosenFunctions) else choice
        return Conversation(
            messages=whole_turns(pieces(self.instructions, items)),
            tools=[] if mode == "none" else self._offered(),
            must_call=mode.full_name if isinstance(mode, ChosenFunction) else mode == "required",
            allowed_tools=[tool.full_name for tool in choice.tools] if isinstance(choice, ChosenFunctions) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            template_variables=variables | (self.chat_template_kwargs or {}),
            date=self.template_date,
            separate_reasoning=self.separate_reasoning,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            reasoning_budget=self.thinking_token_budget,
        )

    def _offered(self) -> list[OfferedTool]:
        tools = self.all_tools()
        if sum(len(tool.grammar) for _, tool in tools if isinstance(tool, CustomTool)) > MAX_CUSTOM_GRAMMAR_CHARS:
            raise ToolError(f"the tools' grammars must have at most {MAX_CUSTOM_GRAMMAR_CHARS} characters in all")
        return [tool.offered() for tool in tools]
