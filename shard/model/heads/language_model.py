"""The language-model head: float32 logits, for a bounded number of rows at a time. Ranks split the vocabulary."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.shard.model.builder import Builder
from lockstep.shard.model.inputs.tokens import table_rows
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import MatrixSource


@dataclass(frozen=True)
class LanguageModelSpec:
    bias: bool = False
    scale: float = 1.0
    cap: float | None = None

    def build(self, model: ModelSpec, b: Builder) -> "LanguageModel":
        return LanguageModel(self, model, b)

    def adjust(self, logits: Tensor, step: Step) -> Tensor:
        if self.scale != 1 or self.cap:
            step.ops.rescale(logits, self.scale, step.live, self.cap)
        return logits


class LanguageModel:
    reads_every_token = False

    def __init__(self, spec: LanguageModelSpec, model: ModelSpec, b: Builder) -> None:
        self.spec, vocab = spec, b.partition.columns(model.vocab_size, "tokens in its vocabulary")
        self.out = b.scratch(vocab, dtype=torch.float32, length="logit_rows")
        self.projection = b.projection(head_source(model, b, vocab.own, spec.bias), self.out)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.spec.adjust(self.projection(x, step), step)


def head_source(model: ModelSpec, b: Builder, own: range, bias: bool) -> MatrixSource:
    """A tied head that keeps its stored values on one rank equals the embedding's source, so one weight serves both."""
    rows = b.rows(model.names.head, model.vocab_size, own)
    if model.tied:
        rows = replace(table_rows(model, b), taken=own, fallbacks=(rows,), bias_module=rows.module if bias else None)
    else:
        rows = replace(rows, if_missing="if its head is its embedding, pass --config-override tie_word_embeddings=true")
        if (packed := b.matrix([rows], b.hidden_size, bias)).published and packed.format.groups:
            return packed
    if b.formats.types:
        return b.matrix([rows], b.hidden_size, bias)
    return MatrixSource((rows,), b.hidden_size, range(b.hidden_size), b.formats.head, bias=bias)
