"""Tokenizer files as people and old releases save them."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from lockstep.proto.runtime.errors import StartupError
from lockstep.router.text.loading import load_text

CONFIG = "tokenizer_config.json"


def edit(path, **changes):
    entries = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in entries.items() if value is not ...}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_change_nothing(copy, encoding):
    (copy / "chat_template.jinja").write_text("{% for m in messages %}\n{{ m.content }}é\n{% endfor %}\n")
    plain = load_text(copy)
    for path in copy.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_text(copy).identity == plain.identity


@pytest.mark.parametrize(
    ("generation", "eos_token", "expected"),
    [
        ([0, 7], "<|im_end|>", {0, 2, 7}),
        (0, {"__type": "AddedToken", "content": "<|im_end|>", "lstrip": False}, {0, 2}),
        (None, "<|im_start|>", {1}),
        (..., None, {2}),  # from config.json
    ],
)
def test_eos_ids(copy, generation, eos_token, expected):
    edit(copy / "generation_config.json", eos_token_id=generation)
    edit(copy / CONFIG, eos_token=eos_token)
    tokenizer = load_text(copy).tokenizer
    assert tokenizer.eos_ids == expected <= tokenizer.special_ids


@pytest.mark.parametrize("generation", [None, "{}"])
@pytest.mark.parametrize(
    "config",
    [
        {"eos_token_id": [2, 1]},
        {"eos_token_id": ..., "text_config": {"eos_token_id": [2, 1]}},
        {"eos_token_id": None, "text_config": {"eos_token_id": [2, 1]}},
        {"eos_token_id": 1, "text_config": {"eos_token_id": 7}},
    ],
)
def test_eos_ids_that_only_the_models_config_lists(copy, generation, config):
    (copy / "generation_config.json").unlink()
    if generation:
        (copy / "generation_config.json").write_text(generation)
    edit(copy / "config.json", **config)
    assert load_text(copy).tokenizer.eos_ids == {1, 2}


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (CONFIG, {"additional_special_tokens": ["<fim>"]}),
        (CONFIG, {"extra_special_tokens": ["<fim>"]}),
        (CONFIG, {"extra_special_tokens": {"fim_token": "<fim>"}}),
        (CONFIG, {"added_tokens_decoder": {"2000": {"content": "<fim>", "special": True, "normalized": False}}}),
        (CONFIG, {"added_tokens_decoder": {"2000": {"content": "<fim>", "special": False, "normalized": False}}}),
        ("special_tokens_map.json", {"pad_token": {"content": "<fim>", "normalized": False}}),
    ],
)
def test_tokens_that_only_a_config_lists(copy, file, changes):
    edit(copy / file, **changes)
    tokenizer, oracle = load_text(copy).tokenizer, PreTrainedTokenizerFast.from_pretrained(copy)
    assert 2000 in (ids := tokenizer.encode("a<fim>b", True))
    assert ids == oracle.encode("a<fim>b")
    assert (2000 in tokenizer.special_ids) == (oracle.decode([2000], skip_special_tokens=True) == "")


def test_saved_truncation_and_padding_are_not_applied(copy):
    before = load_text(copy).tokenizer.encode("one two three four", True)
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "x"}
    edit(copy / "tokenizer.json", truncation=truncation, padding=padding)
    assert load_text(copy).tokenizer.encode("one two three four", True) == before


def test_where_templates_come_from(copy):
    def sources(*override):
        templates = load_text(copy, *override).templates
        return templates.source(), templates.source(with_tools=True)

    edit(copy / CONFIG, chat_template=...)
    assert sources() == (None, None)
    edit(copy / "processor_config.json", chat_template="processor")
    assert sources() == ("processor", "processor")
    edit(copy / CONFIG, chat_template=[{"name": "tool_use", "template": "t"}, {"name": "default", "template": "d"}])
    assert sources() == ("d", "t")
    edit(copy / "chat_template.json", chat_template="json")
    assert sources() == ("json", "json")
    (copy / "chat_template.jinja").write_text("jinja")
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert sources() == ("jinja", "tools")
    edit(copy / "mine.json", chat_template="mine")
    assert sources(str(copy / "mine.json")) == ("mine", "mine")


def test_the_identity_follows_what_changes_an_answer_and_names_it(copy):
    for file, changes, parts in [
        (CONFIG, {"model_max_length": 5}, set()),
        (CONFIG, {"chat_template": "other"}, {"chat_template"}),
        ("generation_config.json", {"eos_token_id": [2, 9]}, {"eos_token_ids"}),
        ("tokenizer.json", {"post_processor": None}, {"tokenizer"}),
    ]:
        before = load_text(copy).identity.parts()
        edit(copy / file, **changes)
        assert {name for name, _ in load_text(copy).identity.parts().items() - before.items()} == parts


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json, and transformers cannot make one"),
        ("tokenizer.json", '{"version": "1.0", "mod', "tokenizer.json is not a valid tokenizer"),
        (CONFIG, "{,}", "tokenizer_config.json is not valid JSON"),
        (CONFIG, '{"eos_token": 2}', "tokenizer_config.json has a malformed token"),
        (CONFIG, '{"chat_template": [{"name": "default"}]}', "tokenizer_config.json has a malformed token or chat"),
        ("generation_config.json", '{"eos_token_id": "2"}', "has eos_token_id '2'; make it a token id"),
    ],
)
def test_a_broken_file_is_named(copy, file, content, message):
    (copy / file).unlink()
    if content is not None:
        (copy / file).write_text(content)
    with pytest.raises(StartupError, match=message):
        load_text(copy)
