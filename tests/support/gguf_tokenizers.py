"""A tokenizer as the metadata that llama.cpp's converter makes of it."""

import json
from pathlib import Path

from gguf import TokenType

ID_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def tokenizer_metadata(folder, pre=None):
    """From a checkpoint's files. `pre` names a byte-level one's splitting, if it is not SmolLM2's or GPT-2's."""
    saved, config = (json.loads((Path(folder) / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    ids = saved["model"]["vocab"] | {each["content"]: each["id"] for each in saved["added_tokens"]}
    types = [TokenType.NORMAL] * len(ids)
    for each in saved["added_tokens"]:
        types[each["id"]] = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
    values = {"tokens": sorted(ids, key=ids.get), "token_type": list(map(int, types))}
    values |= {f"{key}_token_id": ids[config[name]] for name, key in ID_KEYS.items() if config.get(name)}
    values["add_bos_token"] = "SpecialToken" in (saved["post_processor"] or {}).get("single", [{}])[0]
    if saved["model"].get("byte_fallback"):
        values |= {"model": "llama", "scores": [-float(rank) for rank in range(len(ids))]}
    else:
        merges = [each if isinstance(each, str) else " ".join(each) for each in saved["model"]["merges"]]
        pre = pre or ("smollm" if "Digits" in str(saved["pre_tokenizer"]) else "gpt-2")
        values |= {"model": "gpt2", "pre": pre, "merges": merges}
    template = {"tokenizer.chat_template": config["chat_template"]} if config.get("chat_template") else {}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | template
