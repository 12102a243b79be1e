"""Tiny checkpoints that embed or classify, and what transformers and sentence-transformers make of them."""

import json
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from safetensors.torch import save_file

from lockstep.proto.source.task import POOLINGS
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.golden.models import integers
from tests.support import families
from tests.support.checkpoints import edit_config, read_tensors, write_tensors

HIDDEN, LONGEST = families.SIZES["hidden_size"], 110  # past MPNet's last bucket
BERT = {"intermediate_size": 104, "max_position_embeddings": 128}
ROBERTA = BERT | {"pad_token_id": 1, "type_vocab_size": 1}
ENCODERS = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA | {"type_vocab_size": 2, "hidden_act": "gelu_new"},
    "camembert": ROBERTA,
    "mpnet": BERT | {"pad_token_id": 1},
    "distilbert": {"hidden_dim": 104, "max_position_embeddings": 128, "activation": "relu"},
    "modernbert": BERT | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 12},
}
ENCODERS["modernbert"] |= {"cls_token_id": 1, "sep_token_id": 2}
YES, NO = 270, 41


def pooling(*modes, **settings):
    flags = {key: mode in modes for mode, key in POOLINGS.items()}
    return "Pooling", {"word_embedding_dimension": HIDDEN, **flags, **settings}


def dense(inputs, outputs, activation, bias=True, **settings):
    sizes = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return "Dense", sizes | {"activation_function": f"torch.nn.{activation}", **settings}


NORMALIZE, LAYER_NORM = ("Normalize", None), ("LayerNorm", {"dimension": 40})
ANSWERS = "LogitScore", {"true_token_id": YES, "false_token_id": NO}


@dataclass(frozen=True)
class Pooler:
    family: str
    saved_as: str = "AutoModel"
    modules: tuple = ()
    config: dict = field(default_factory=dict)

    @property
    def is_encoder(self):
        return self.family in ENCODERS


def classifier(family, labels, **config):
    return Pooler(family, "AutoModelForSequenceClassification", config={"num_labels": labels, **config})


BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
POOLERS = {
    "bert-mean": Pooler("bert", modules=(pooling("mean"), NORMALIZE)),
    "bert-masked-lm": Pooler("bert", "AutoModelForMaskedLM"),
    "bert-every-pooling": Pooler("bert", modules=(pooling(*POOLINGS, include_prompt=False),)),
    "roberta-layers": Pooler(
        "roberta",
        modules=(pooling("cls"), dense(HIDDEN, 40, "Tanh"), LAYER_NORM, NORMALIZE, dense(40, 24, "GELU", bias=False)),
    ),
    "xlm-roberta-max": Pooler("xlm-roberta", modules=(pooling("max"),)),
    "camembert-bare": Pooler("camembert"),
    "mpnet-mean": Pooler("mpnet", modules=(pooling("mean"), NORMALIZE)),
    "distilbert-dense": Pooler("distilbert", modules=(pooling("mean"), dense(HIDDEN, 40, "Identity"))),
    "modernbert-mean": Pooler("modernbert", modules=(pooling("mean"),)),
    "modernbert-dense-scores": Pooler(
        "modernbert",
        modules=(pooling("cls"), dense(HIDDEN, 40, "ReLU"), dense(40, 1, "Identity", module_output_name="scores")),
    ),
    "bert-reranker": classifier("bert", 1),
    "xlm-roberta-labels": classifier("xlm-roberta", 3),
    "mpnet-labels": classifier("mpnet", 2),
    "distilbert-labels": classifier("distilbert", 2),
    "modernbert-labels": classifier("modernbert", 5, classifier_pooling="mean", **BIASES),
    "modernbert-reranker": classifier("modernbert", 1, classifier_pooling="cls"),
    "qwen3-bare": Pooler("qwen3", modules=(pooling("lasttoken"), NORMALIZE), config={"tie_word_embeddings": False}),
    "qwen3_next-dense": Pooler(
        "qwen3_next", "AutoModelForCausalLM", (pooling("lasttoken"), dense(HIDDEN, 40, "Identity"))
    ),
    "qwen3-answers": Pooler("qwen3", "AutoModelForCausalLM", (ANSWERS,), {"tie_word_embeddings": True}),
    "gemma2-answers": Pooler("gemma2", "AutoModelForCausalLM", (ANSWERS,)),
    "gpt2-labels": classifier("gpt2", 3),
    "llama-reward": classifier("llama", 1),
}


def write_pooler(folder, pooler):
    """In float32, as embedders are published."""
    import transformers

    own = ENCODERS.get(pooler.family) or families.MODELS.get(pooler.family, families.GROUPED)
    config = transformers.AutoConfig.for_model(
        pooler.family, **json.loads(json.dumps(families.SIZES | own | pooler.config))
    )
    families.write_saved(folder, getattr(transformers, pooler.saved_as).from_config(config))
    write_tensors(folder, {name: tensor.float() for name, tensor in read_tensors(folder).items()})
    edit_config(folder, dtype="float32")
    if pooler.modules:
        write_modules(folder, pooler.modules)
    return folder


def write_modules(folder, modules):
    """As sentence-transformers 2 saved them."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, start=1):
        path = f"{index}_{kind}"
        home = "sentence_transformers." + ("cross_encoder.modules" if kind == "LogitScore" else "models")
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"{home}.{kind}"})
        if config is None:
            continue
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
        shapes = {"norm.weight": (40,), "norm.bias": (40,)} if kind == "LayerNorm" else {}
        if kind == "Dense":
            shapes = {"linear.weight": (config["out_features"], config["in_features"])}
            shapes |= {"linear.bias": (config["out_features"],)} if config["bias"] else {}
        if shapes:
            tensors = {name: (integers(path + name, *shape) - 128) / 512 for name, shape in shapes.items()}
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))


def inputs(lengths=(LONGEST, 1, 37, 16, 70)):
    """Pairs, with a prompt to leave out. One has RoBERTa's padding inside, and none ends in a decoder's."""
    chunks = []
    for index, length in enumerate(lengths):
        ids = (integers(f"input {index}", length).long() + 3).tolist()
        ids = [1 if index == 2 and place in (4, 5, 20) else token for place, token in enumerate(ids)]
        types, blocks = [0] * (length // 2) + [1] * (length - length // 2), range(1 + 7 * index, 8 + 7 * index)
        chunks.append(SyntheticChunk(ids, blocks, token_types=types, skipped_rows=min(index, length - 1)))
    return chunks


def fitted(pooler, chunks):
    """Without what a router would not send to this model."""
    typed = pooler.family in ("bert", "xlm-roberta")
    skips = any(config and config.get("include_prompt") is False for _, config in pooler.modules)
    return [
        replace(each, token_types=each.token_types * typed, skipped_rows=each.skipped_rows * skips) for each in chunks
    ]


def pieces(chunk, size):
    """An input as steps, of which the last pools it."""
    ids, steps = chunk.token_ids, []
    for start, stop in pairwise([*range(0, len(ids), size), len(ids)]):
        piece = replace(chunk, token_ids=ids[start:stop], start=start, source=int(start > 0), saves={stop: 1})
        steps.append(build_step([replace(piece, sampled_rows=int(stop == len(ids)))]))
    return steps


def vectors(results, count):
    return np.frombuffer(b"".join(result.vectors for result in results), np.float32).reshape(count, -1)


@torch.no_grad()
def their_vectors(folder, pooler, chunks):
    """Each input alone, before a last Normalize."""
    import transformers
    from sentence_transformers import SentenceTransformer

    if pooler.saved_as == "AutoModelForSequenceClassification" or pooler.modules == (ANSWERS,):
        model = getattr(transformers, pooler.saved_as).from_pretrained(folder)
    else:
        model = SentenceTransformer(str(folder), device="cpu")
        modules = list(model)[: -1 if pooler.modules[-1:] == (NORMALIZE,) else None]
    rows = []
    for chunk in chunks:
        ids = torch.tensor([chunk.token_ids])
        features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        features |= {"token_type_ids": torch.tensor([chunk.token_types])} if chunk.token_types else {}
        if isinstance(model, SentenceTransformer):
            features["prompt_length"] = chunk.skipped_rows
            for module in modules:
                features = module(features)
            rows.append(features.get("scores", features["sentence_embedding"])[0])
        else:
            logits = model(**features).logits[0]
            rows.append(logits[-1, [YES]] - logits[-1, [NO]] if pooler.modules else logits)
    return torch.stack(rows).numpy()
