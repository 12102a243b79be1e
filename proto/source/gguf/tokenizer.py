"""A GGUF's tokenizer, chat templates and stop ids, as transformers saves them."""

import json

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf import tokenizer_byte_level, tokenizer_sentencepiece
from lockstep.proto.source.gguf.header import Header
from lockstep.proto.source.gguf.vocabulary import NAMED_TOKENS, Vocabulary
from lockstep.proto.source.interface import Json

# A GGUF keeps one EOS of the several that a model may have, so llama.cpp knows the others by their spelling.
_ENDS = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<end_of_utterance>", "<EOT>", "▁<EOT>", "<|EOT|>"),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer(header: Header) -> str:
    vocabulary = Vocabulary(header)
    parts = (tokenizer_byte_level if _is_byte_level(vocabulary) else tokenizer_sentencepiece).parts(vocabulary)
    spellings = {token_id: token for token, token_id in parts["model"]["vocab"].items() if token_id in vocabulary.added}
    left, right = _stripping(vocabulary)
    added = [
        {"id": token_id, "content": spellings[token_id], "special": special, "single_word": False, "normalized": False}
        | {"lstrip": token_id in left, "rstrip": token_id in right}
        for token_id, special in vocabulary.added.items()
    ]
    whole = {"version": "1.0", "added_tokens": added, "post_processor": _framing(vocabulary), **parts}
    return json.dumps(whole, ensure_ascii=False, check_circular=False, separators=(",", ":"))


def tokenizer_config(header: Header) -> Json:
    vocabulary = Vocabulary(header)
    return {f"{name}_token": token for name in NAMED_TOKENS if (token := vocabulary.named(name))}


def chat_templates(header: Header) -> dict[str, str]:
    """llama.cpp starts a chat with BOS whether or not the template does, so some exporters take it out of theirs."""
    vocabulary = Vocabulary(header)
    if _framing_id(vocabulary, "bos") is None or not (bos := vocabulary.named("bos")):
        return vocabulary.templates
    # The line break after a comment is dropped, so the template's first line still starts a line.
    return {
        name: source if "bos_token" in source or bos in source else "{{ bos_token }}{# #}\n" + source
        for name, source in vocabulary.templates.items()
    }


def generation_config(header: Header) -> Json:
    vocabulary, sampling = Vocabulary(header), header.fields("general.sampling.").values
    config = {ours: sampling[theirs] for theirs, ours in _SAMPLING.items() if theirs in sampling}
    if suppressed := vocabulary.array("suppress_tokens", int):
        config["suppress_tokens"] = suppressed
    return config | {"eos_token_id": _stop_ids(vocabulary)}


def _is_byte_level(vocabulary: Vocabulary) -> bool:
    if vocabulary.kind not in ("gpt2", "llama", "gemma4"):
        raise StartupError(
            f"{vocabulary.header.where} has a tokenizer of the kind {vocabulary.kind[:80]!r}, and only gpt2, llama and "
            "gemma4 are supported; serve the model from its safetensors"
        )
    return vocabulary.kind == "gpt2"


def _stripping(vocabulary: Vocabulary) -> tuple[set[int], set[int]]:
    """The added tokens that take the spaces before them, and those after. A GGUF has no place to say that Phi's do."""
    ids = {vocabulary.tokens[token_id]: token_id for token_id in vocabulary.added}
    if "<|im_sep|>" in ids and vocabulary.fields.text("pre", "") == "dbrx":  # Phi-4
        tags = {token_id for token, token_id in ids.items() if token.startswith("<|")}
        return tags, tags
    if "<|end|>" in ids and vocabulary.header.architecture == "phi3":  # Phi-3 and Phi-4-mini
        return set(), {ids[token] for token in ids.keys() - {"<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"}}
    return set(), set()


def _framing_id(vocabulary: Vocabulary, name: str) -> int | None:
    """BOS or EOS, if every text gets it."""
    usual = name == "bos" and (not _is_byte_level(vocabulary) or tokenizer_byte_level.splitting(vocabulary).adds_bos)
    # Gemma 4 needs its BOS, and its first files say otherwise.
    is_added = vocabulary.fields.flag(f"add_{name}_token", usual) or (usual and vocabulary.kind == "gemma4")
    return vocabulary.named_id(name) if is_added else None


def _framing(vocabulary: Vocabulary) -> Json:
    framing = {name: found for name in ("bos", "eos") if (found := _framing_id(vocabulary, name)) is not None}

    def framed(sequence: str, type_id: int) -> list[Json]:
        names = (name for name in ("bos", sequence, "eos") if name == sequence or name in framing)
        return [{"SpecialToken" if name in framing else "Sequence": {"id": name, "type_id": type_id}} for name in names]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            name: {"id": name, "ids": [found], "tokens": [vocabulary.tokens[found]]} for name, found in framing.items()
        },
    }


def _stop_ids(vocabulary: Vocabulary) -> list[int]:
    tokens = vocabulary.tokens
    ends = {tokens[token_id]: token_id for token_id in vocabulary.added if tokens[token_id] in _ENDS}
    if "<|return|>" in ends:
        ends.pop("<|end|>", None)  # gpt-oss goes on after it, from its thought to its answer
    if "</s>" in ends and not vocabulary.added[ends["</s>"]]:
        del ends["</s>"]  # for Gemma it is HTML
    listed = (*map(vocabulary.named_id, ("eos", "eot", "eom")), *vocabulary.array("eos_token_ids", int))
    return sorted({*ends.values(), *(token_id for token_id in listed if token_id is not None)})
