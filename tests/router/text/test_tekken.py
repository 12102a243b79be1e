"""A Mistral repository whose only tokenizer is tekken.json, against Mistral's own library."""

import asyncio
import json
from importlib.resources import files

import pytest

from lockstep.launcher.hub.contents import Need, needed_files
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.names import weight_files
from lockstep.router.text.loading import load_text

MESSAGES = [
    {"role": "user", "content": "Hello, 世界 12345"},
    {"role": "assistant", "content": "It's me."},
    {"role": "user", "content": "Who?"},
]


def test_ids_and_chats_are_mistrals_own(tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tekken = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_text())
    tekken["config"] |= {"default_vocab_size": 4000, "version": "v7"}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:3000]}))
    theirs, text = MistralTokenizer.from_file(tmp_path / "tekken.json"), load_text(tmp_path)
    sample = MESSAGES[0]["content"]
    assert list(text.tokenizer.encode(sample, True)) == theirs.instruct_tokenizer.tokenizer.encode(sample, True, False)
    assert text.tokenizer.eos_ids == {2}

    async def render():
        try:
            return await text.templates.render(MESSAGES)
        finally:
            text.templates.close()

    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=MESSAGES)).tokens
    assert list(text.tokenizer.encode(asyncio.run(render()), False)) == expected


def test_a_damaged_one_is_named(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(StartupError, match=r"cannot read .*tekken\.json"):
        load_text(tmp_path)


def test_it_is_fetched_where_needed_and_the_second_copy_of_the_weights_never():
    names = ["config.json", "tekken.json", "model-00001-of-00001.safetensors"]
    listing = [*names, "params.json", "consolidated.safetensors"]
    assert needed_files("m", listing, Need.WEIGHTS, None) == names
    assert "tekken.json" not in needed_files("m", [*listing, "tokenizer.json"], Need.WEIGHTS, None)
    assert weight_files("m", listing, None) == names[2:]
