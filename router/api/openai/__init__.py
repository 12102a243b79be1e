"""The OpenAI-compatible routes."""

from aiohttp import web

from lockstep.router.api.openai import replies
from lockstep.router.api.openai.bodies import ChatRequest, CompletionRequest
from lockstep.router.api.openai.chat import chat_completions
from lockstep.router.api.openai.completions import completions
from lockstep.router.http.routes import Call, Route


async def list_models(call: Call) -> web.StreamResponse:
    name = call.service.settings.model.model_id
    model = replies.Model(
        id=name, object="model", created=0, owned_by=name, max_model_len=call.service.limits.max_total_tokens
    )
    return await call.answer(replies.ModelList(object="list", data=[model]))


ROUTES = (
    Route(
        "POST",
        "/v1/chat/completions",
        chat_completions,
        "Answer a conversation, as OpenAI's API does",
        body=ChatRequest,
        response=replies.ChatCompletion,
        events=replies.ChatCompletionChunk,
        example={"messages": [{"role": "user", "content": "What is deep learning?"}], "max_tokens": 20},
    ),
    Route(
        "POST",
        "/v1/completions",
        completions,
        "Continue or score a text, as OpenAI's API does",
        body=CompletionRequest,
        response=replies.Completion,
        events=replies.Completion,
        example={"prompt": "Deep learning is", "max_tokens": 20},
    ),
    Route("GET", "/v1/models", list_models, "List the served model", response=replies.ModelList, needs_key=False),
)
