"""What transformers computes for a real checkpoint. Each result is computed once, and kept under build/."""

# ruff: noqa: RUF071 (`commonprefix` is for lists of ids here, not for paths)

import functools
import gc
import hashlib
import inspect
import json
import os
from pathlib import Path

import torch
import transformers

CACHE = Path(__file__).parents[2] / "build/oracle"


def _cached(function):
    """The model's folder, which is the first argument, is named after its commit."""

    @functools.wraps(function)
    def cached(folder, *inputs):
        key = json.dumps([Path(folder).name, transformers.__version__, inspect.getsource(function), inputs])
        path = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if not path.exists():
            with torch.no_grad():
                result = function(folder, *inputs)
            gc.collect()  # a server needs the model's memory next
            CACHE.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(result))
            path.with_suffix(".part").rename(path)
        return json.loads(path.read_text())

    return cached


@_cached
def logprobs(folder, rows):
    """Of all but each row's first token, in float32. A layer is upcast only while it runs, to halve the memory."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation="eager")
    stored = {}
    for layer in model.modules():
        if type(layer).__name__ in model._no_split_modules:
            stored[layer] = [(weight, weight.data) for weight in layer.parameters()]

    def upcast(layer, _):
        layer.float()

    def restore(layer, *_):
        for weight, data in stored[layer]:
            weight.data = data

    for layer in stored:
        layer.register_forward_pre_hook(upcast)
        layer.register_forward_hook(restore)
    for weight in set(model.parameters()) - {weight for layer in stored for weight in layer.parameters()}:
        weight.data = weight.data.float()
    ids = torch.tensor(rows)
    logits = model(ids[:, :-1], use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).flatten().tolist()


@_cached
def generate(folder, dtype, prompts, max_new_tokens):
    """Each prompt's greedy ids, with the one that ends them. The prompts' common prefix is computed once."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    shared = os.path.commonprefix([prompt[:-1] for prompt in prompts])
    cache = None
    if shared:
        cache = model(torch.tensor([shared]), use_cache=True, logits_to_keep=1).past_key_values
        cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long))
    width = max(map(len, prompts))
    ids = torch.tensor([shared + [-1] * (width - len(prompt)) + prompt[len(shared) :] for prompt in prompts])
    options = {"past_key_values": cache, "do_sample": False, "max_new_tokens": max_new_tokens}
    rows = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)[:, width:].tolist()
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]
