"""A tiny model that wants to say one fixed text."""

import tokenizers
import torch

from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors

VOCAB_SIZE, EOS = 320, 2


def write_scripted(folder, pieces, template, cued=(), **config):
    """Each piece becomes one token, whose embedding points the head to the next. Any other token leads to the first.

    `cued` has further scripts. A template asks for one by ending the prompt with its first piece.
    """
    every = [piece for script in (pieces, *cued) for piece in script]
    write_checkpoint(folder, vocab_size=VOCAB_SIZE - len(every), **config)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(every)
    ids = [backend.token_to_id(piece) for piece in every]
    next_ids = [id for script in (pieces, *cued) for id in (*map(backend.token_to_id, script[1:]), EOS)]
    write_checkpoint(folder, vocab_size=VOCAB_SIZE, **config)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    tensors = {name: torch.full_like(tensor, "norm" in name) for name, tensor in read_tensors(folder).items()}
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0], embedding[ids, 0] = 1, 0
    for direction, (token, following) in enumerate(zip(ids, next_ids, strict=True), start=1):
        embedding[token, direction], head[following, direction] = 1, 3
    head[ids[0], 0] = 3
    write_tensors(folder, tensors)
    return folder
