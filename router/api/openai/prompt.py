"""From OpenAI's bodies to the server's own requests."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lockstep.proto.sampling import Sampling
from lockstep.router.api.openai import bodies
from lockstep.router.chat.tool_grammar import tool_grammar
from lockstep.router.chat.tools import Message, Tool, ToolUse, call_format, explain_tools, fit_history
from lockstep.router.errors import InvalidRequest, RequestError, ToolError
from lockstep.router.http.parsing import parse_json
from lockstep.router.requests.request import Grammar, Request
from lockstep.router.requests.service import Service


@dataclass(frozen=True)
class PreparedChat:
    text: str  # the conversation through the template; also the request's prompt
    request: Request
    tools: ToolUse | None  # how to read the reply, if it may call any


def base_request(
    body: bodies.CommonRequest, prompt: str | tuple[int, ...], max_tokens: int | None, top_n: int
) -> Request:
    """All that chat and completions have in common."""
    greedy = body.temperature == 0 or body.top_p == 0
    sampling = Sampling(
        temperature=0.0 if greedy else body.temperature or 1.0,
        top_k=max(body.top_k or 0, 0),
        top_p=body.top_p or 1.0,
        typical_p=body.typical_p or 1.0,
        repetition_penalty=body.repetition_penalty or 1.0,
        count_penalty=body.frequency_penalty or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        logit_bias=tuple(sorted({int(token): bias for token, bias in (body.logit_bias or {}).items()}.items())),
        top_n=top_n,
        raw_logprobs=True,
    )
    return Request(
        prompt=prompt,
        max_new_tokens=max_tokens,
        sampling=sampling,
        seed=None if body.seed is None else body.seed % 2**64,
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ())),
        keep_stop_text=False,
        ignore_eos=bool(body.ignore_eos),
        grammar=body.response_format.grammar() if body.response_format else None,
    )


def copies(request: Request, count: int) -> list[Request]:
    """One request for each choice. The first is the request itself, so `n` does not change its answer."""
    if request.seed is None:
        return [request] * count
    return [request, *(replace(request, seed=(request.seed + index) % 2**64) for index in range(1, count))]


def check_top_n(service: Service, field: str, count: int | None) -> int:
    limit = service.settings.max_top_n_tokens
    if count is not None and count > limit:
        raise InvalidRequest(f"`{field}` must be <= {limit} (--max-top-n-tokens). Given: {count}")
    return count or 0


async def prepare_chat(service: Service, body: bodies.ChatRequest) -> PreparedChat:
    top_n = check_top_n(service, "top_logprobs", body.top_logprobs)
    request = base_request(body, "", body.max_completion_tokens or body.max_tokens, top_n if body.logprobs else 0)
    offered = [] if body.tool_choice == "none" else body.tools or []
    template = service.templates.source(with_tools=bool(offered)) or ""
    use = _tool_use(body, template)
    messages = fit_history([_plain_message(message) for message in body.messages], template)
    tools = [_plain_tool(tool) for tool in offered]
    if use is not None:
        if request.grammar is not None:
            raise ToolError("Grammar and tools are mutually exclusive: drop `response_format` or `tools`")
        if not use.format.native:
            messages = explain_tools(messages, unlisted=[] if service.templates.uses_tools else tools)
        if body.tool_prompt:
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}\n---\n{body.tool_prompt}"}
        # A format's markers may be special tokens, and the grammar allows no others.
        request = replace(
            request, grammar=Grammar("lark", tool_grammar(use, service.tokenizer)), keep_special_text=True
        )
    text = await service.render_chat(messages, tools or None, body.chat_template_kwargs)
    return PreparedChat(text, replace(request, prompt=text, add_special_tokens=False), use)


def _tool_use(body: bodies.ChatRequest, template: str) -> ToolUse | None:
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if not body.tools:
        raise ToolError("`tool_choice` asks for a call, but `tools` is empty")
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise ToolError("two of `tools` have the same name")
    named = choice not in ("auto", "required")
    if named:
        name = choice if isinstance(choice, str) else choice.function.name
        if name not in functions:
            raise ToolError(f"Tool with name {json.dumps(name[:256])} not found in `tools`")
        functions = {name: functions[name]}
    return ToolUse(
        format=call_format(template),
        tools=tuple(
            Tool(name=name, parameters=function.parameters or {"properties": {}}, strict=bool(function.strict))
            for name, function in functions.items()
        ),
        required=choice != "auto",
        parallel=not named and body.parallel_tool_calls is not False,
    )


def _plain_tool(tool: bodies.Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.function.model_dump(exclude_none=True, exclude={"strict"})}


def _plain_message(message: bodies.Message) -> Message:
    """As transformers' templates expect it: content is a string, and a call's arguments are an object."""
    content = message.content or ""
    plain: Message = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "".join(part.text or "" for part in content),
    }
    if message.name is not None:
        plain["name"] = message.name
    if message.reasoning_content is not None:
        plain["reasoning_content"] = message.reasoning_content
    if message.tool_call_id is not None:
        plain["tool_call_id"] = str(message.tool_call_id)
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
    return plain


def _plain_call(call: bodies.ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        # A call that was cut short is no JSON, and stays the text that it is.
        with suppress(RequestError):
            arguments = parse_json(arguments.encode())
    plain = {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
    return plain if call.id is None else {"id": str(call.id), **plain}
