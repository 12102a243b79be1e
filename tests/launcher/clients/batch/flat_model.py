"""A model whose logits are all zero. Only the sampler decides its answers, so they outlive changes to the kernels."""

import json

from tests.support.checkpoints import CHAT_TEMPLATE, read_tensors, write_checkpoint, write_tensors


def write_flat_model(folder):
    """Its template prints the date, and its generation_config.json has sampling."""
    folder = write_checkpoint(folder, vocab_size=300)
    tensors = read_tensors(folder)
    tensors["lm_head.weight"].zero_()
    write_tensors(folder, tensors)
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}\n" + CHAT_TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.3, "top_p": 0.5}))
    return folder
