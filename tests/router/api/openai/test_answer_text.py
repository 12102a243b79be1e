"""What of a scripted SentencePiece model's output is a chat's text: its first space, its stops and its logprobs."""

from contextlib import closing

import pytest

from lockstep.router.api.common.logprobs import Logprobs
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.api.openai.chat import _ChatChoice
from lockstep.router.engine.messages import NewTokens
from tests.router.chat.model_text import EOS, ChatModel
from tests.router.chat.test_formats import QUESTION, template
from tests.router.requests.rig import INFO, SETTINGS, Rig

CONTINUED = {"messages": [*QUESTION, {"role": "assistant", "content": "So"}]}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padding")
    model = ChatModel(folder, template("<think>"), ["<think>", "</think>"], kind="sentencepiece")
    with closing(model), closing(Rig(model.text)) as rig:
        yield rig


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("output", "fields", "content"),
    [
        ("the sea 🦜", {}, "the sea 🦜"),
        ("the sea", CONTINUED, " the sea"),
        ("in the sea", {"stop": ["he s"]}, "in t"),
        ("in the sea", {"stop": ["the end"]}, "in the sea"),
        ("a b c b", {"stop": ["b"], "min_tokens": 3}, "a b c "),
        ("<think>a\n\nb</think>\n\nthe sea\n\nand", {"stop": ["\n\n"]}, "the sea"),
        ("<think>a</think>b", {"separate_reasoning": False}, "<think>a</think>b"),
    ],
)
def test_the_text_is_the_answer_and_its_logprobs_join_to_it(rig, output, fields, content, stream):
    body = ChatRequest.model_validate({"messages": QUESTION, "logprobs": True, **fields})
    ticket = rig.open()
    [reply] = rig.run(rig.chats.start(ticket, body.to_conversation(), body.to_request(SETTINGS, INFO)))
    generation, ids = reply.generation, rig.tokenizer.encode(output, False)
    assert rig.tokenizer.token_bytes[ids[0]].startswith((b" ", b"<think>"))
    rig.send(NewTokens(generation.job, [(id, -1.0, ()) for id in (*ids, EOS)], "eos_token"))
    choice, said, entries = _ChatChoice(reply, body, Logprobs(rig.tokenizer, 0)), "", []
    if stream:
        for token in generation.tokens():
            for chunk in choice.chunks(token, reply.read(token.released, token.finish_reason)):
                said += chunk["delta"]["content"]
                entries += chunk["logprobs"]["content"] if chunk["logprobs"] else []
    else:
        whole = choice.whole()
        said, entries = whole["message"]["content"], list(whole["logprobs"]["content"])
    rig.streams.close(ticket)
    assert said == bytes(byte for entry in entries for byte in entry["bytes"]).decode() == content
