"""One reply as a response: its items, and the whole at any moment."""

import time
from collections.abc import Iterable
from typing import Any

from lockstep.router.api.blocks import Block, Blocks
from lockstep.router.api.common.logprobs import Logprobs, TokenLogprob
from lockstep.router.api.headers import served_name
from lockstep.router.api.responses import replies
from lockstep.router.api.responses.body import ResponseRequest
from lockstep.router.api.responses.custom import CustomTool, InputReader
from lockstep.router.api.responses.tools import FunctionTool, Namespace
from lockstep.router.errors import RequestError
from lockstep.router.http.routes import Exchange

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Output:
    def __init__(self, exchange: Exchange, body: ResponseRequest, blocks: Blocks) -> None:
        self._id = exchange.ticket.id
        self._created_at = int(time.time())
        self._blocks = blocks
        self._generation = blocks.reply.generation
        self._settings = _settings(exchange, body)
        self._scores = Logprobs(exchange.tokenizer, body.top_logprobs or 0) if body.with_logprobs else None
        self._tools = {tool.name: tool for tool in body.all_tools()}

    def response(self, error: RequestError | None = None) -> replies.Response:
        finish = self._blocks.finish
        cut_short = finish is not None and finish.reason == "length"
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": int(time.time()) if finish and not cut_short else None,
            "status": "failed" if error else "incomplete" if cut_short else "completed" if finish else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "error": {"code": "server_error", "message": error.body()["error"]} if error else None,
            "output": map(self.item, self._blocks.all) if finish and not error else [],
            "usage": self._usage() if finish else None,
            **self._settings,
        }

    def item_id(self, block: Block) -> str:
        prefix = "ctc" if self.is_custom(block) else _ID_PREFIXES[block.kind]
        return f"{prefix}_{self._id.removeprefix('resp_')}{block.index}"

    def is_custom(self, block: Block) -> bool:
        return block.call is not None and isinstance(self._tools[block.call.name].tool, CustomTool)

    def item(self, block: Block, opening: bool = False) -> replies.OutputItem:
        id = self.item_id(block)
        status: replies.ItemStatus = "in_progress" if opening else "incomplete" if block.cut_short else "completed"
        if block.call:
            namespace, tool = self._tools[block.call.name]
            call = replies.AnyCall(id=id, status=status, call_id=block.call.id, name=tool.name)
            if namespace:
                call["namespace"] = namespace
            if self.is_custom(block):
                return {"type": "custom_tool_call", **call, "input": InputReader().read(block.text)}
            return {"type": "function_call", **call, "arguments": block.text}
        parts: list[Any] = [] if opening else [self.part(block)]
        if block.kind == "reasoning":
            return replies.ReasoningItem(type="reasoning", id=id, status=status, summary=[], content=parts)
        return replies.MessageItem(type="message", id=id, status=status, role="assistant", content=parts)

    def part(self, block: Block) -> replies.OutputText | replies.ReasoningText:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self.logprobs(block.tokens)}

    def logprobs(self, tokens: range) -> Iterable[TokenLogprob]:
        scores, generation = self._scores, self._generation
        read = (generation.token(index, True) for index in tokens)
        return (scores.of_text(each, each.text) for each in read if not generation.hides(each.id)) if scores else []

    def _usage(self) -> replies.ResponseUsage:
        job, generated = self._generation.job, self._generation.generated_tokens
        return {
            "input_tokens": len(job.prompt),
            "input_tokens_details": {"cached_tokens": self._generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._blocks.reply.reasoning_tokens},
            "total_tokens": len(job.prompt) + generated,
        }


def _settings(exchange: Exchange, body: ResponseRequest) -> replies.Settings:
    [generation] = exchange.ticket.generations
    sampling, choice = generation.request.sampling, body.tool_choice or "auto"
    text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
    if text.setdefault("format", {"type": "text"})["type"] == "json_schema":
        text["format"] = {"name": "", "description": None, "strict": False} | text["format"]
    return {
        "model": served_name(exchange),
        "instructions": body.instructions,
        "tools": _shown_tools(body.tools or ()),
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": text,
        "reasoning": {"effort": body.reasoning.effort if body.reasoning else None, "summary": None},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.count_penalty,
        "top_logprobs": sampling.top_n,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "safety_identifier": body.safety_identifier,
        "prompt_cache_key": body.prompt_cache_key,
        "seed": generation.seed,
        "system_fingerprint": exchange.ticket.fingerprint,
        "previous_response_id": None,
        "max_tool_calls": None,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def _shown_tools(tools: Iterable[object]) -> list[dict[str, Any]]:
    """Those that the model saw."""
    shown: list[dict[str, Any]] = []
    for tool in tools:
        if isinstance(tool, FunctionTool):
            shown.append(vars(tool))
        elif isinstance(tool, CustomTool):
            shown.append(tool.model_dump(exclude_none=True))
        elif isinstance(tool, Namespace):
            shown.append({**vars(tool), "description": tool.description or "", "tools": _shown_tools(tool.tools)})
    return shown
