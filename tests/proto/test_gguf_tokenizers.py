"""A GGUF's tokenizer against the model's own: transformers', SentencePiece's and Mistral's."""

import asyncio
import itertools
import json
import random
from importlib.resources import files

import numpy as np
import pytest
import tokenizers
from gguf import TokenType
from huggingface_hub import snapshot_download

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source.gguf import tokenizer as gguf_tokenizer
from lockstep.proto.source.gguf.header import Header
from lockstep.proto.source.gguf.parts import read_header
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.loading import check_same_vocabulary, parse_tokenizer
from tests.real import test_small_tool_model as granite
from tests.support.gguf_files import write_gguf
from tests.support.gguf_tokenizers import tokenizer_metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = map(int, TokenType)
MISTRAL = files("mistral_common") / "data"
AWKWARD = [
    *("a", "Hello", " world", "CamelCase", "HTTP", "'s", "'LL", "’t", "1", "23", "4567890", "²", "Ⅳ", "٣", "!", "..."),
    *(" ", "  ", "   ", " " * 35, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u200b", "\x00", "\x04", "\x85"),
    *("é", "e\u0301", "世界", "한국어", "नमस्ते", "🚀", "👨‍👩‍👧", "\U0010ffff", "/", "://", "_", "<", "|>"),
]


def awkward_texts(*extra):
    rng = random.Random(0)
    return ["", *("".join(rng.choices([*AWKWARD, *extra], k=rng.randint(1, 12))) for _ in range(400))]


@pytest.fixture
def header(tmp_path):
    """Keywords are the keys under tokenizer.ggml. Only small vocabularies pass through a file, as writing is slow."""
    names = (tmp_path / f"{number}.gguf" for number in itertools.count())

    def write(metadata=None, architecture="llama", **values):
        metadata = (metadata or {}) | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
        if len(metadata.get("tokenizer.ggml.tokens", ())) > 10_000:
            return Header("memory", metadata | {"general.architecture": architecture}, {}, {}, 0)
        return read_header(
            write_gguf(next(names), architecture, metadata, {"output_norm.weight": np.ones(1, np.float32)})
        )

    return write


def load(header):
    return parse_tokenizer(gguf_tokenizer.tokenizer(header), header.where)


def assert_same_ids(ours, theirs, texts):
    for text in texts:
        assert ours.encode(text, add_special_tokens=False).ids == theirs(text), repr(text)


def small(added=(), pre="gpt-2", **values):
    """Every byte, and then `added`, which maps tokens to their types."""
    alphabet, added = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), dict(added)
    tokens, types = [*alphabet, *added], [NORMAL] * 256 + list(added.values())
    return {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types} | values


@pytest.fixture(scope="module")
def learned():
    """Merges that were learned across words, so that they show wherever a text is split."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = steps = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=steps.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(awkward_texts(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def test_smollm2_has_its_own_ids_and_decodes_them(header, real_model):
    own, ours = (
        tokenizers.Tokenizer.from_file(f"{real_model}/tokenizer.json"),
        load(header(tokenizer_metadata(real_model))),
    )
    for text in awkward_texts("<|im_start|>", "<|im_end|>", "<reponame>"):
        mine, theirs = ours.encode(text), own.encode(text)
        assert (mine.ids, mine.offsets, ours.decode(mine.ids)) == (theirs.ids, theirs.offsets, own.decode(theirs.ids))


def test_granite_4_has_its_own_ids(header):
    folder = snapshot_download(granite.MODEL, revision=granite.REVISION, allow_patterns="tokenizer*.json")
    own, ours = (
        tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"),
        load(header(tokenizer_metadata(folder, "dbrx"))),
    )
    assert_same_ids(ours, lambda text: own.encode(text).ids, awkward_texts("<|end_of_text|>", "<tool_call>"))


@pytest.mark.parametrize(
    ("architecture", "pre", "name"),
    [
        ("qwen3", "qwen2", "Qwen2Tokenizer"),
        ("qwen35", "qwen35", "Qwen3_5Tokenizer"),
        ("llama", "gpt-2", "GPT2Tokenizer"),
        ("granitemoe", "refact", "GPT2Tokenizer"),
    ],
)
def test_text_is_normalized_and_split_as_by_transformers(header, learned, architecture, pre, name):
    import transformers

    vocab, merges = learned
    own = getattr(transformers, name)(vocab=vocab, merges=merges)
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(vocab, key=vocab.get),
        "merges": list(map(" ".join, merges)),
    }
    assert_same_ids(load(header(None, architecture, **values)), own.encode, awkward_texts())


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", ["McCoy", "'S", " ", "123", "45", "!\n", "/a"]),
        ("dbrx", ["McCoy", "'S", " ", "123", "45", "!\n", "/a"]),
        ("gpt-4o", ["Mc", "Coy'S", " ", "123", "45", "!\n/", "a"]),
        ("tekken-num3", ["Mc", "Coy", "'S", " ", "12", "345", "!\n/", "a"]),
    ],
)
def test_digits_and_cases_split_words(header, pre, words):
    text = "".join(words)
    found = load(header(**small(pre=pre))).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop] for _, (start, stop) in found] == words


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("dbrx", 3)])
def test_llama_3_takes_a_whole_word_that_no_merge_makes(header, pre, count):
    assert len(load(header(**small({"abc": NORMAL}, pre))).encode("abc").ids) == count


def test_tekken_has_mistrals_ids(header, tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tekken = json.loads((MISTRAL / "tekken_240718.json").read_text())
    tekken["config"]["default_vocab_size"] = 9000
    (path := tmp_path / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:8000]}))
    convert_tekken_tokenizer(str(path)).save_pretrained(tmp_path / "converted")
    own, ours = Tekkenizer.from_file(path), load(header(tokenizer_metadata(tmp_path / "converted", "tekken")))
    assert_same_ids(ours, lambda text: own.encode(text, False, False), awkward_texts())


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_has_its_own_ids_and_decodes_them(header, has_scores):
    from sentencepiece import SentencePieceProcessor

    own = SentencePieceProcessor(str(MISTRAL / "tokenizer.model.v1"))
    ids = range(own.vocab_size())
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE if own.IsByte(each) else NORMAL for each in ids[3:]]
    scores = [own.GetScore(each) if has_scores else -1000.0 for each in ids]
    ours = load(header(model="llama", tokens=list(map(own.IdToPiece, ids)), token_type=types, scores=scores))
    assert_same_ids(ours, own.encode, awkward_texts())
    assert all(ours.decode(ours.encode(text).ids) == text for text in awkward_texts())
    assert ours.encode("a").ids == own.encode("a", add_bos=True)


def pieces(added=(), **values):
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "▁": NORMAL, "a": NORMAL, "▁a": NORMAL} | dict(added)
    return {"model": "llama", "tokens": list(tokens), "token_type": list(tokens.values())} | values


@pytest.mark.parametrize(
    ("architecture", "values", "text", "expected"),
    [
        ("llama", pieces(), " a</s>a", "<s> ▁ ▁a </s> ▁a"),
        ("llama", pieces(**{"metaspace.prepend_scheme": "first"}), "a</s>a", "<s> ▁a </s> a"),
        ("llama", pieces({"[INST]": CONTROL}), "[INST] a", "<s> [INST] ▁a"),
        ("llama", pieces(add_bos_token=False, add_eos_token=True), "a", "▁a </s>"),
        ("phi3", pieces({"<|end|>": CONTROL}), "<|end|>\n a", "<s> <|end|> ▁a"),
        ("phi3", small({"<|im_sep|>": CONTROL}, "dbrx"), "a <|im_sep|>\na", "a <|im_sep|> a"),
        # Gemma 3 has runs of spaces as added tokens, which the converter respells.
        (
            "gemma3",
            pieces({"  ": USER_DEFINED, "   ": USER_DEFINED}, add_space_prefix=False),
            "a     a",
            "<s> a ▁▁▁ ▁▁ a",
        ),
        ("gemma4", pieces(model="gemma4", merges=["▁ a"], bos_token_id=1, add_bos_token=False), "a a", "<s> a ▁a"),
    ],
)
def test_spaces_and_framing_are_each_familys_own(header, architecture, values, text, expected):
    ours = load(header(None, architecture, **values))
    assert list(map(ours.id_to_token, ours.encode(text).ids)) == expected.split()


def test_added_tokens_are_the_models_own_and_not_the_converters(header):
    added = {"<|end|>": CONTROL, "<think>": USER_DEFINED, "<|fim_pad|>": CONTROL, "<start_of_turn>": NORMAL}
    padding = {"[PAD260]": USER_DEFINED, "[PAD261]": UNUSED}
    found = header({"tokenizer.chat_template": "<start_of_turn>"}, **small(added | padding, padding_token_id=0))
    ours = load(found)
    special = {token.content: token.special for token in ours.get_added_tokens_decoder().values()}
    assert special == {"<|end|>": True, "<think>": False, "<|fim_pad|>": False, "<start_of_turn>": True}
    assert ours.get_vocab_size() == 260 and gguf_tokenizer.tokenizer_config(found) == {}


@pytest.mark.parametrize(
    ("added", "stops"),
    [
        ({"<|eot_id|>": CONTROL, "<|eom_id|>": CONTROL, "<|python_tag|>": CONTROL}, ["<|eot_id|>", "<|eom_id|>"]),
        ({"<|end|>": CONTROL, "</s>": USER_DEFINED}, ["<|end|>"]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, ["<|return|>", "<|call|>"]),
        ({"<|im_end|>": CONTROL, "</s>": NORMAL}, ["<|im_end|>"]),
    ],
)
def test_a_reply_stops_at_the_end_of_a_turn(header, added, stops):
    values = small({"<done>": CONTROL} | added, eos_token_id=256)
    ids = gguf_tokenizer.generation_config(header(**values))["eos_token_id"]
    assert [values["tokens"][each] for each in ids] == ["<done>", *stops]


def test_a_draft_model_may_be_in_the_other_format(header, tmp_path):
    values = small({"<|im_end|>": CONTROL})
    own = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(values["tokens"], range(256), strict=False)), []))
    own.add_special_tokens(["<|im_end|>"])
    own.save(str(tmp_path / "tokenizer.json"))
    folder = ModelSettings(model_id="folder", path=str(tmp_path))
    check_same_vocabulary(ModelSettings(model_id="same", path=header(**values).where), folder)
    with pytest.raises(StartupError, match="first at id 256"):
        check_same_vocabulary(
            ModelSettings(model_id="other", path=header(**small({"ab": NORMAL})).where),
            ModelSettings(model_id="another", path=header(**small({"ba": NORMAL})).where),
        )


def test_ollamas_spellings_give_the_same_tokenizer(header):
    def assert_same(usual, **ollamas):
        assert gguf_tokenizer.tokenizer(header(**usual | ollamas)) == gguf_tokenizer.tokenizer(header(**usual))

    gemma = pieces({"<0x0A>": BYTE}, model="gemma4", merges=["▁ a"], bos_token_id=1)
    assert_same(gemma, model="llama", pre="gemma4", token_type=[*gemma["token_type"][:-1], USER_DEFINED])
    tekken = small(pre="tekken")
    tekken["tokens"][3] = "[INST]"
    assert_same(tekken, pre="default")
    assert gguf_tokenizer.generation_config(header(**small(eos_token_ids=[5, 9])))["eos_token_id"] == [5, 9]


def test_sampling_defaults_come_from_the_header(header):
    found = header({"general.sampling.temp": 0.6, "general.sampling.top_k": 20}, **small(suppress_tokens=[7]))
    expected = {"temperature": 0.6, "top_k": 20, "suppress_tokens": [7], "eos_token_id": []}
    assert gguf_tokenizer.generation_config(found) == expected


@pytest.mark.parametrize(
    ("start", "adds_bos", "expected"),
    [("{{ bos_token }}", True, "<s>"), ("<s>", True, "<s>"), ("  ", True, "<s>"), ("", False, "")],
)
def test_a_chat_has_one_bos_whether_or_not_its_template_writes_it(header, start, adds_bos, expected):
    named = {"tokenizer.chat_template": "{% if 1 %}chat{% endif %}", "tokenizer.chat_template.tool_use": "{# #}tools"}
    found = header({key: start + source for key, source in named.items()}, **pieces(add_bos_token=adds_bos))
    templates = ChatTemplates(gguf_tokenizer.chat_templates(found), gguf_tokenizer.tokenizer_config(found))
    try:
        prompts = [asyncio.run(templates.render([{"role": "user", "content": ""}], tools)) for tools in (None, [{}])]
    finally:
        templates.close()
    assert prompts == [expected + "chat", expected + "tools"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (small(pre="kimi-k2"), "pre-tokenizer 'kimi-k2'"),
        (small(pre="default"), "does not name its pre-tokenizer"),
        (small(model="rwkv"), "of the kind 'rwkv'"),
        ({"model": "gpt2"}, "no tokens"),
        (small(token_type=[1, 1]), "2 entries for 256 tokens"),
        (small({"a": NORMAL}), "'a' twice"),
        (small(merges=["a b"]), "`ab` out of vocabulary"),
        (small(merges=["Ġ Ġ"]), "not a valid tokenizer"),
        (small(merges=["a b c"]), "not a valid tokenizer"),
        (small(eos_token_id="</s>"), "eos_token_id"),
        (pieces(scores=[0.0]), "1 entries for 6 tokens"),
    ],
)
def test_what_cannot_be_tokenized_rightly_is_refused_by_name(header, values, complaint):
    with pytest.raises(StartupError, match=complaint) as refusal:
        load(found := header(**values))
    assert found.where in str(refusal.value)
