"""What holds on every API: whose cache a caller shares, what a reply is labelled with, and which status is logged."""

import grpc
import pytest

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.lockstep_pb2_grpc import TextGenerationStub

CHATS = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
}
LABELLED = CHATS | {"/v1/completions": lambda text: {"prompt": text, "max_tokens": 1}}
BODIES = LABELLED | {
    "/generate": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 1}},
    "/inference/v1/generate": lambda text: {"token_ids": list(text.encode()), "sampling_params": {"max_tokens": 1}},
}
PROMPT = " and so on" * 20


def cached_tokens(server, api, headers, fields):
    if api == "grpc":
        request = pb.GenerateRequest(prompt={"text": PROMPT}, parameters={"max_new_tokens": 1, **fields})
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            *_, last = TextGenerationStub(channel).Generate(request, metadata=list(headers.items()))
        return last.finish.cached_tokens
    return int(server.post(api, BODIES[api](PROMPT) | fields, headers=headers).headers["x-cached-tokens"])


@pytest.mark.parametrize("api", [*BODIES, "grpc"])
def test_the_cache_is_shared_only_within_one_credential_and_salt(tiny, api):
    one, other = {"authorization": f"Bearer {api} 1"}, {"authorization": f"Bearer {api} 2"}
    callers = [
        (one, {}),
        (other, {}),
        (one, {"cache_salt": "a"}),
        (one, {"cache_salt": "b"}),
        (other, {"cache_salt": "a"}),
        (one | {"x-cache-salt": "c"}, {}),
        (one | {"x-cache-salt": "c"}, {"cache_salt": "a"}),
        ({"x-api-key": f"{api} 3"}, {}),
    ]
    assert not any(cached_tokens(tiny, api, *caller) for caller in callers)
    assert all(cached_tokens(tiny, api, *caller) for caller in callers)
    assert cached_tokens(tiny, api, {"x-api-key": f"{api} 1"}, {})


@pytest.mark.parametrize("path", LABELLED)
def test_a_reply_is_labelled_with_the_served_model(tiny, path):
    assert (
        tiny.post(path, BODIES[path]("a") | {"model": "gpt-4"}).json()["model"] == tiny.get("/info").json()["model_id"]
    )


@pytest.mark.parametrize("path", CHATS)
def test_a_chat_may_fix_its_date(tiny, path):
    assert (
        tiny.post(path, BODIES[path]("a") | {"template_date": "2024-02-29"}).headers["x-template-date"] == "2024-02-29"
    )
    for wrong in ("2023-02-29", "today", 5):
        assert "template_date" in tiny.post(path, BODIES[path]("a") | {"template_date": wrong}).text


@pytest.mark.parametrize("path", BODIES)
def test_the_log_has_the_status_that_the_client_got(tiny, path):
    status = tiny.post(path, {}, headers={"x-request-id": f"bad{path}!"}).status_code
    assert f"status={status}" in tiny.wait_for_log(f"bad{path}!")
