"""A whole step, captured on one batch and replayed on others."""

from dataclasses import fields, replace

import torch

from lockstep.kernels.layouts import BLOCK_TOKENS, Activation, Norm, NormKind
from lockstep.kernels.routing import Routing
from lockstep.kernels.testing.attention import AttentionShape, rotary_table
from lockstep.kernels.testing.matmul import RandomWeight, Storage
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.rig import Results, Rig, require_same_bits
from lockstep.kernels.testing.sampling import Draw, blank_choices, logit_rows

ROWS = 4
WIDTH = 64
VOCAB_SIZE = 128
EXPERTS = 4
STEPS = ([Run(0, 0, 4)], [Run(1, 0, 2), Run(0, 4, 5)], [Run(0, 5, 6)])


class ReplayedStep:
    """A model of one layer over static buffers."""

    def __init__(self, rig: Rig, layer: AttentionShape, storage: Storage, experts: bool) -> None:
        heads, plain = layer.heads, Storage(rig.precision)
        self.rig, self.layer, self.experts = rig, layer, experts
        self.pages = Pages(rig, [6, 2])
        self.cache = self.pages.cache(heads, layer.cache_dtype)
        self.rotary = rotary_table(rig, 6, heads.dim)
        self.batch = self.pages.batch(STEPS[0], spare_sequences=1)
        self.rows = logit_rows(rig, [Draw(torch.zeros(VOCAB_SIZE), {"temperature": 1})] * 2, [0, 0], padding=0)
        self.slot_tokens = rig.indices(torch.zeros(self.pages.num_blocks, BLOCK_TOKENS))
        self.last_sampled, self.choices = rig.indices([0, 0]), blank_choices(rig, 2)

        self.qkv = rig.blank(ROWS, (heads.query + 2 * heads.kv) * heads.dim)
        self.attended = rig.blank(ROWS, heads.query * heads.dim)
        self.x, self.normed = rig.blank(ROWS, WIDTH), rig.blank(ROWS, WIDTH)
        self.residual, self.scores = (rig.blank(ROWS, width, dtype=torch.float32) for width in (WIDTH, EXPERTS))
        self.expert_ids, self.shares = rig.indices(torch.zeros(ROWS, 2)), rig.put(torch.zeros(ROWS, 2))
        self.activated = rig.blank(ROWS, 2, WIDTH)
        self.last, self.logits = rig.blank(2, WIDTH), rig.blank(2, VOCAB_SIZE, dtype=torch.float32)

        self.table, self.norm = RandomWeight(rig, plain, VOCAB_SIZE, WIDTH).pack(), rig.put(rig.normal(WIDTH))
        self.qkv_weight = RandomWeight(rig, storage, self.qkv.shape[1], WIDTH).pack()
        self.out_weight = RandomWeight(rig, storage, WIDTH, self.attended.shape[1]).pack()
        self.head = RandomWeight(rig, storage, VOCAB_SIZE, WIDTH).pack()
        self.router = RandomWeight(rig, plain, EXPERTS, WIDTH).pack()
        self.expert_weight = RandomWeight(
            rig, replace(storage, activation=Activation.SWIGLU), EXPERTS, WIDTH, WIDTH
        ).pack()

    def load(self, runs: list[Run]) -> None:
        tokens = sum(run.stop - run.start for run in runs)
        batch = self.pages.batch(runs, ROWS - tokens, spare_sequences=2 - len(runs))
        batch.token_ids[:tokens] = batch.positions[:tokens] + 7
        for item in fields(batch):
            getattr(self.batch, item.name).copy_(getattr(batch, item.name))
        self.rows.count.fill_(len(runs))
        self.rows.tokens.copy_(batch.query_starts[1:] - 1)

    def __call__(self) -> None:
        ops, batch, heads, live = self.rig.ops, self.batch, self.layer.heads, self.batch.num_tokens
        ops.load_tokens(batch, self.last_sampled, self.slot_tokens)
        ops.embed(batch.token_ids, self.table, self.x, live)
        ops.add_norm(self.x, self.residual, Norm(NormKind.RMS, 1e-5, self.norm), self.normed, live, first=True)
        ops.matmul(self.normed, self.qkv_weight, self.qkv, live)
        ops.rope_and_store(self.qkv, self.rotary, heads, batch, self.cache)
        ops.attention(self.qkv[:, : heads.query * heads.dim], heads, batch, self.cache, self.attended)
        ops.matmul(self.attended, self.out_weight, self.x, live)
        if self.experts:
            ops.matmul(self.x, self.router, self.scores, live)
            ops.route(self.scores, Routing(), self.expert_ids, self.shares, live)
            ops.expert_matmul(self.x, self.expert_weight, self.expert_ids, self.activated, live)
            ops.combine_experts(self.activated, self.shares, self.x, live)
        ops.take_rows(self.x, self.rows.tokens, self.last, self.rows.count)
        ops.matmul(self.last, self.head, self.logits, self.rows.count)
        ops.sample(self.logits, self.rows, batch, self.slot_tokens, self.last_sampled, self.choices)


def replayed(rig: Rig, layer: AttentionShape, storage: Storage, experts: bool) -> Results:
    step = ReplayedStep(rig, layer, storage, experts)
    step.load(STEPS[0])
    step()  # a capture cannot compile
    results: list[Results] = []
    for run in (rig.ops.capture(step), step):
        step.cache.data.view(torch.uint8).fill_(0xFF)
        results.append({})
        for index, runs in enumerate(STEPS):
            step.load(runs)
            run()
            results[-1][f"ids of step {index}"] = step.choices.token_ids[: len(runs)].clone()
            results[-1][f"logprobs of step {index}"] = step.choices.logprobs[: len(runs)].clone()
    for name, eager in results[1].items():
        require_same_bits(f"replaying a capture ({name})", results[0][name], eager)
    return results[1]
