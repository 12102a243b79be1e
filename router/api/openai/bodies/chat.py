"""The body of a chat completion."""

from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, AliasChoices, Field

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.content import Function, TextOrRefusal, as_content, as_role, earlier_call
from lockstep.router.api.common.options import CommonRequest, CountOrAll
from lockstep.router.api.common.sampling import AtLeastOne, ChatFields, Count, Name, checked_top_n
from lockstep.router.api.common.unreadable import BY_MEDIUM, SCREENED, TEXT, Media
from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.messages import Message as ChatMessage
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.http.bodies import Body, Items, JsonObject, optional
from lockstep.router.limits import MAX_MESSAGES, MAX_TOOLS
from lockstep.router.requests.request import Request


class ContentPart(TextOrRefusal):
    type: Literal["text", "refusal"] = Field(description="Both are read as text.")


Parts = Items[Annotated[Annotated[ContentPart, TEXT] | Media, BY_MEDIUM]]


class FunctionCall(Body):
    name: Name = Field(description="Of the tool.")
    arguments: str | JsonObject | None = optional("JSON.", validation_alias=AliasChoices("arguments", "parameters"))


class ToolCall(Body):
    id: str | int | None = optional("Its result names this.")
    function: FunctionCall = Field(description="What was called.")


class Message(Body):
    role: str = Field(description="`system` or `developer`, `user`, `assistant`, and `tool` or `function`.")
    content: str | Parts | None = optional("Only an assistant's message may leave it out.")
    refusal: str | None = optional("Stands in for an empty `content`.")
    name: str | None = optional("Of the speaker or the tool, for templates that show it.")
    reasoning: Any = optional("The thought before an assistant's message, as a string.")
    reasoning_content: str | None = optional("As `reasoning`.")
    tool_calls: Items[ToolCall] | None = optional("The calls that an assistant's message made.")
    function_call: FunctionCall | None = optional("The older form of one call.")
    tool_call_id: str | int | None = optional("The call that a tool's message answers.")

    def to_message(self) -> ChatMessage:
        if self.content is None and self.role not in ("assistant", "function"):
            raise ValueError("`content` is required, except in an assistant's message")
        thought = self.reasoning_content
        if not thought and self.reasoning and isinstance(self.reasoning, str):
            thought = self.reasoning
        sent = self.tool_calls or (self.function_call and [ToolCall(function=self.function_call)])
        calls = [earlier_call(each.id, each.function.name, each.function.arguments) for each in sent] if sent else ()
        call_id = None if self.tool_call_id is None else str(self.tool_call_id)
        content = as_content(self.content or self.refusal)
        role = "tool" if self.role == "function" else as_role(self.role)
        return ChatMessage(role, content, thought, tuple(calls), self.name, call_id)


class Tool(Body):
    type: Literal["function"] = Field("function", description="The only kind.")
    function: Function = Field(description="What the model may call.")


class FunctionName(Body):
    name: str = Field(description="Of one of `tools`.")


class NamedToolChoice(Body):
    function: FunctionName = Field(description="The tool to call.")


class AllowedTools(Body):
    mode: Literal["auto", "required"] = Field("auto", description="Whether the reply may be text.")
    tools: Items[NamedToolChoice] = Field(description="Those that may be called.")


class AllowedToolsChoice(Body):
    allowed_tools: AllowedTools = Field(description="The prompt still lists every tool, and so stays in the cache.")


class ChatRequest(CommonRequest, ChatFields):
    # Each is translated as it is validated, so that a long conversation is in memory once.
    messages: Annotated[Items[Annotated[Message, AfterValidator(Message.to_message)]], SCREENED] = Field(
        min_length=1, max_length=MAX_MESSAGES, description="The conversation. A final assistant message is continued."
    )
    max_tokens: AtLeastOne | None = optional("Reasoning included. All that fits if unset.")
    max_completion_tokens: AtLeastOne | None = optional("Wins over `max_tokens`.")
    logprobs: bool | None = optional("Report each token's logprob.")
    top_logprobs: Count | None = optional("With `logprobs`, report this many alternatives.")
    echo: bool | None = optional("Start the text with the final message's, if that is an assistant's.")

    tools: Items[Tool] | None = optional("What the model may call.", max_length=MAX_TOOLS)
    tool_choice: str | NamedToolChoice | AllowedToolsChoice | None = optional("`auto`, `none`, `required` or a tool.")
    parallel_tool_calls: bool | None = optional("If false, a reply has one call at most.")
    tool_prompt: str | None = optional("Appended to the last message when tools are offered.")

    reasoning_effort: str | None = optional("For the template. `none` asks for no thought.")
    thinking_token_budget: CountOrAll | None = optional("Close the thought after this many tokens; -1 is never.")
    include_reasoning: bool | None = optional("If false, the thought is generated and counted, but not sent.")

    add_generation_prompt: bool | None = optional("End the prompt with the opening of an assistant's message.")
    continue_final_message: bool | None = optional("End the prompt inside the final message.")
    documents: Items[JsonObject] | None = optional("For templates that take retrieved documents.")
    verbosity: str | None = optional("For templates that take it.")

    @property
    def echoed(self) -> str:
        last = cast(ChatMessage, self.messages[-1])
        return last.text if self.echo and last.role == "assistant" else ""

    def to_request(self, settings: RouterSettings, info: FleetInfo) -> Request:
        """All but the prompt."""
        top_n = checked_top_n("top_logprobs", self.top_logprobs, settings)
        return self._request(
            settings, info, self.max_completion_tokens or self.max_tokens, top_n if self.logprobs else 0
        )

    def to_conversation(self) -> Conversation:
        choice, allowed = self.tool_choice or "auto", None
        if isinstance(choice, AllowedToolsChoice):
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        modes = {"none": False, "auto": False, "required": True}
        names = ("add_generation_prompt", "continue_final_message", "documents", "verbosity")
        variables = {name: value for name in names if (value := getattr(self, name)) is not None}
        return Conversation(
            messages=cast(list[ChatMessage], self.messages),
            tools=[] if choice == "none" else [tool.function.offered() for tool in self.tools or ()],
            must_call=modes.get(choice, choice) if isinstance(choice, str) else choice.function.name,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls is not False,
            tool_prompt=self.tool_prompt,
            template_variables=variables | (self.chat_template_kwargs or {}),
            date=self.template_date,
            add_special_tokens=bool(self.add_special_tokens),
            separate_reasoning=self.separate_reasoning,
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=None if self.thinking_token_budget == -1 else self.thinking_token_budget,
        )
