"""Byte-level BPE. A GGUF has the merges, but only a name for how text is split into words before them."""

from dataclasses import dataclass

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.vocabulary import Vocabulary
from lockstep.proto.source.interface import Json

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}


@dataclass(frozen=True)
class Splitting:
    steps: tuple[Json, ...] = ()
    gpt2_words: bool = False  # after the steps
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, as in tiktoken
    nfc: bool = False
    adds_bos: bool = False  # where the file does not say


def _split(*patterns: str) -> tuple[Json, ...]:
    return tuple(
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    )


def _words(digits: str, letters: str = r"\p{L}") -> tuple[Json, ...]:
    return _split(rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}")


def _cased_words(digits: str, ending: str = "") -> tuple[Json, ...]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return _split(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}")


_GPT2 = Splitting(gpt2_words=True)
_SPLITTINGS = {
    name: splitting
    for names, splitting in (
        ("gpt-2 phi-2 granite-docling", _GPT2),
        ("smollm starcoder refact", Splitting((_EACH_DIGIT,), gpt2_words=True)),
        ("dbrx", Splitting(_words(_THREE_DIGITS))),
        ("smaug-bpe", Splitting(_words(_THREE_DIGITS), ignore_merges=True)),
        ("llama-bpe llama3 llama-v3", Splitting(_words(_THREE_DIGITS), ignore_merges=True, adds_bos=True)),
        ("qwen2 deepseek-r1-qwen", Splitting(_words(_DIGIT), nfc=True)),
        ("qwen35", Splitting(_words(_DIGIT, r"\p{L}\p{M}"), nfc=True)),
        ("tekken pixtral", Splitting(_cased_words(_DIGIT), ignore_merges=True, adds_bos=True)),
        ("tekken-num3", Splitting(_cased_words(_THOUSANDS), ignore_merges=True, adds_bos=True)),
        ("gpt-4o llama4", Splitting(_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"), ignore_merges=True)),
        (
            "deepseek-coder",
            Splitting((*_split(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+"), _EACH_DIGIT)),
        ),
    )
    for name in names.split()
}
# Early files, and some of Ollama's, name no splitting. These vocabularies are known by one token in its place.
_LANDMARKS = {
    (128009, "<|eot_id|>"): "llama-bpe",
    (151645, "<|im_end|>"): "qwen2",
    (200002, "<|return|>"): "gpt-4o",
    (3, "[INST]"): "tekken",
}


def splitting(vocabulary: Vocabulary) -> Splitting:
    name, where = vocabulary.fields.text("pre", "default"), vocabulary.header.where
    known = (pre for (place, token), pre in _LANDMARKS.items() if vocabulary.tokens[place : place + 1] == [token])
    if name in ("default", "") and not (name := next(known, "")):
        raise StartupError(
            f"{where} does not name its pre-tokenizer in tokenizer.ggml.pre, so prompts would get the wrong tokens; "
            "download a newer file, or convert the model again with a current llama.cpp"
        )
    if name not in _SPLITTINGS:
        raise StartupError(
            f"{where} has the pre-tokenizer {name[:80]!r}, which is not supported; serve the model from its "
            f"safetensors, or choose one with any of {', '.join(sorted(_SPLITTINGS))}"
        )
    # Granite 3 has Refact's vocabulary, by which the converter names it, but does not split digits off first.
    return _GPT2 if name == "refact" and vocabulary.header.architecture.startswith("granite") else _SPLITTINGS[name]


def parts(vocabulary: Vocabulary) -> Json:
    rules = splitting(vocabulary)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": rules.gpt2_words}
    return {
        "normalizer": {"type": "Sequence", "normalizers": vocabulary.normalizers(rules.nfc)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*rules.steps, to_bytes]},
        "model": {
            "type": "BPE",
            "ignore_merges": rules.ignore_merges,
            "vocab": vocabulary.ids(),
            "merges": vocabulary.array("merges", str),
        },
        "decoder": to_bytes,
    }
