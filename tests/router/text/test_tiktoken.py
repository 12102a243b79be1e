"""A Moonshot repository, whose only tokenizer is tiktoken.model, against tiktoken."""

import base64
import json
from importlib.resources import files
from random import Random

import pytest
import tiktoken

from lockstep.launcher.hub.contents import Need, needed_files
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import _MOONSHOT_WORDS
from lockstep.router.text.loading import load_text

RANKS = 4000
ADDED = {"[BOS]": RANKS, "[EOS]": RANKS + 1, "<|im_end|>": RANKS + 2, "<think>": RANKS + 22, "[PAD]": RANKS + 255}
CONFIG = {
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {id: {"content": text, "special": text != "<think>"} for text, id in ADDED.items()},
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
}
PIECES = [*" \n\r\t/.-é的是の한🦜\u0301", "  ", "the", "The", "HTTP", "ing", "'s", "'LL", "12345", "<think>", "[PAD]"]


def test_ids_are_tiktokens(tmp_path):
    entries = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_text())["vocab"][:RANKS]
    (tmp_path / "tiktoken.model").write_text("".join(f"{each['token_bytes']} {each['rank']}\n" for each in entries))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    ranks = {base64.b64decode(each["token_bytes"]): each["rank"] for each in entries}
    theirs = tiktoken.Encoding("kimi", pat_str=_MOONSHOT_WORDS, mergeable_ranks=ranks, special_tokens=ADDED)
    ours, rng = load_text(tmp_path).tokenizer, Random(1)
    for text in ("".join(rng.choices(PIECES, k=12)) for _ in range(500)):
        assert ours.encode(text, True) == theirs.encode(text, allowed_special="all"), text
    assert ours.eos_ids == {ADDED["[EOS]"]}
    assert ADDED["<think>"] not in ours.special_ids and {ADDED["<|im_end|>"], RANKS + 3} <= ours.special_ids


@pytest.mark.parametrize(
    ("config", "message"), [({}, "put a tokenizer.json"), (CONFIG, r"cannot read .*tiktoken\.model")]
)
def test_an_unknown_or_damaged_one_is_refused(tmp_path, config, message):
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        load_text(tmp_path)


def test_it_is_fetched_where_needed():
    names = ["config.json", "tokenizer_config.json", "tiktoken.model", "model.safetensors"]
    assert needed_files("m", [*names, "tokenization_kimi.py"], Need.WEIGHTS, None) == names
    assert "tiktoken.model" not in needed_files("m", [*names, "tokenizer.json"], Need.WEIGHTS, None)
