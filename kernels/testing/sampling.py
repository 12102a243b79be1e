"""Cases for the sampler: each of its rules, and the token ids that it leaves for the next step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, Choices, LogitRows
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.rig import Results, Rig, require_close, require_same_bits
from lockstep.proto.sampling import Sampling

TOP_N = 20
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 4, "count_penalty": 0.4, "presence_penalty": -0.7}
WARPERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "typical_p": 0.8}


@dataclass(frozen=True)
class Draw:
    """A sequence whose last token has a row of logits."""

    logits: Tensor
    record: Mapping[str, Any] = field(default_factory=dict)
    history: Sequence[int] = (0,)
    target: int = -1
    allowed: Sequence[int] | None = None
    biases: Mapping[int, float] = field(default_factory=dict)


def logit_rows(rig: Rig, draws: Sequence[Draw], tokens: Sequence[int], padding: int) -> LogitRows:
    records = np.frombuffer(bytearray().join(Sampling(**draw.record).record for draw in draws), np.int32)
    allowed = np.zeros((len(draws), -(-len(draws[0].logits) // 32) * 32), bool)
    for index, draw in enumerate(draws):
        allowed[index, list(draw.allowed or ())] = True
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    return LogitRows(
        count=rig.live(len(draws)),
        tokens=rig.indices(tokens, padding),
        targets=rig.indices([draw.target for draw in draws], padding),
        masked=rig.indices(
            [(len(draws) - row) * (draw.allowed is not None) for row, draw in enumerate(draws)], padding
        ),
        masks=rig.indices(torch.from_numpy(masks).flip(0)),
        records=rig.indices(torch.from_numpy(records.reshape(len(draws), -1)), padding),
        bias_starts=rig.indices([0, *accumulate(len(draw.biases) for draw in draws)], padding),
        bias_ids=rig.indices([token for draw in draws for token in draw.biases], 1),
        bias_values=rig.put(torch.tensor([*(bias for draw in draws for bias in draw.biases.values()), torch.nan])),
    )


def blank_choices(rig: Rig, rows: int) -> Choices:
    ids, logprobs = torch.full((rows, TOP_N), -7, dtype=torch.int32), torch.full((rows, TOP_N), torch.nan)
    return Choices(rig.put(ids[:, 0]), rig.put(logprobs[:, 0]), rig.put(ids), rig.put(logprobs))


def sample(rig: Rig, draws: Sequence[Draw], padding: int = 1) -> Results:
    lengths = [len(draw.history) for draw in draws]
    pages = Pages(rig, lengths)
    batch = pages.batch([Run(index, 0, length) for index, length in enumerate(lengths)], padding, padding)
    batch = replace(batch, token_ids=rig.indices([token for draw in draws for token in draw.history], padding))
    slot_tokens = rig.indices(torch.full((pages.num_blocks, BLOCK_TOKENS), 2**30))
    last_sampled = rig.indices([-7] * (len(draws) + padding))
    rows = logit_rows(rig, draws, [end - 1 for end in accumulate(lengths)], padding)
    logits = rig.matrix(torch.stack([draw.logits for draw in draws]), padding, torch.float32)
    out = blank_choices(rig, len(logits))

    rig.ops.load_tokens(batch, last_sampled, slot_tokens)
    rig.ops.sample(logits, rows, batch, slot_tokens, last_sampled, out)
    results = {item.name: getattr(out, item.name)[: len(draws)].cpu() for item in fields(out)}
    results["top_logprobs"][results["top_ids"] < 0] = 0  # unspecified
    results["logprobs"][results["logprobs"].isnan()] = 1  # no logprob is, and NaN would equal nothing
    return {**results, "last_sampled": last_sampled[: len(draws)].cpu()}


def rules(rig: Rig, vocab_size: int) -> dict[str, Draw]:
    """Each row asks for a top list, which shows what its rule did to the likeliest tokens and not just to one."""
    logits = torch.randn(vocab_size, generator=rig.generator) * 3
    best = logits.argsort(descending=True)[:8].tolist()
    history = [best[index] for index in rig.integers(5, 40).tolist()] + rig.integers(vocab_size, 9).tolist()
    tied = logits.clamp(max=logits[best[5]])
    broken = logits.index_put((torch.tensor(best[:3]),), torch.tensor([torch.nan, -torch.inf, torch.inf]))
    allowed = sorted({*best[2:7], 31, vocab_size - 1})
    biases = {best[0]: -100.0, best[4]: 2.5, best[1]: -torch.inf, vocab_size - 1: 9.0}
    watermark = {"watermark_gamma": 0.5, "watermark_delta": 2}

    def draw(values: Tensor = logits, /, **record: float) -> Draw:
        return Draw(values, {"top_n": 8, "seed": 0xFEDCBA9876543210, "prompt_length": 30, **record}, history)

    everything = replace(draw(**PENALTIES, **WARPERS, **watermark), allowed=range(1, vocab_size), biases=biases)
    return {
        "greedy": draw(top_n=TOP_N),
        "greedy ignores warpers": draw(min_p=1, top_k=1, top_p=0.1, typical_p=0.1),
        "greedy tie": draw(tied),
        "no top list": draw(top_n=0),
        "target": replace(draw(**PENALTIES, **WARPERS), target=vocab_size - 1, biases=biases),
        **{f"seed {seed}": draw(temperature=2, seed=seed, top_n=0) for seed in (0, 1, 2**32, 2**64 - 1)},
        "cold": draw(temperature=1e-30, top_n=1),
        "hot": draw(temperature=100),
        "min-p": draw(temperature=1.5, min_p=0.2),
        "min-p of 1": draw(tied, temperature=1, min_p=1),
        "min-p, then top-p": draw(temperature=2, min_p=0.3, top_p=0.5),
        "top-k": draw(temperature=1, top_k=3),
        "top-k tie": draw(tied, temperature=1, top_k=2),
        "top-k above the vocabulary": draw(temperature=1, top_k=2**31 - 1),
        "top-p": draw(temperature=1.5, top_p=0.6),
        "top-p tie": draw(tied, temperature=1, top_p=1e-6),
        "typical-p": draw(temperature=1, typical_p=0.3),
        "tiny typical-p": draw(temperature=1, typical_p=1e-6),
        **{name: draw(**{name: value}) for name, value in PENALTIES.items()},
        "repetition of negative logits": draw(logits - 30, repetition_penalty=1.05),
        "watermark": draw(**watermark),
        "biases": replace(draw(), biases=biases),
        "grammar": replace(draw(), allowed=allowed),
        "grammar of one token": replace(draw(**WARPERS), allowed=[vocab_size - 1]),
        "grammar of one banned token": replace(draw(**WARPERS), allowed=[best[1]], biases=biases),
        "not finite": draw(broken, temperature=1, top_n=1),
        "one infinity, scored": replace(draw(logits.index_fill(0, torch.tensor(vocab_size - 1), -torch.inf)), target=0),
        "everything": everything,
        "everything, raw": replace(everything, record={**everything.record, "raw_logprobs": 1}),
    }


def every_rule(rig: Rig, vocab_size: int, only: Sequence[str] = ()) -> Results:
    """Logits are float32 on every backend, so this compares with the reference itself, rule by rule and tightly."""
    draws = {name: draw for name, draw in rules(rig, vocab_size).items() if name in only or not only}
    results = sample(rig, list(draws.values()))
    for name, expected in sample(Rig(ReferenceOps(), rig.precision), list(draws.values())).items():
        for row, rule in enumerate(draws):
            # The 1 keeps the tolerance from vanishing where a logprob is nearly 0.
            require_close(f"{name} under '{rule}'", results[name][row] - 1, expected[row] - 1, 2e-5)
    return results


def by_neighbours(rig: Rig, vocab_size: int) -> Results:
    """A row's results do not depend on its place in the batch, and scoring a token gives the bits of choosing it."""
    draws = rules(rig, vocab_size)
    together = sample(rig, [draws["greedy"], draws["everything, raw"], draws["everything"]])
    for name, alone in sample(rig, [draws["everything"]]).items():
        require_same_bits(f"sampling alone ({name})", alone, together[name][2:])
    chosen = zip(("greedy", "everything, raw"), together["token_ids"].tolist(), strict=False)
    scored = sample(rig, [replace(draws[rule], target=token) for rule, token in chosen])
    for name in ("logprobs", "top_ids", "top_logprobs"):
        require_same_bits(f"scoring instead of sampling ({name})", scored[name], together[name][:2])
    return together


def drafts_and_placeholders(rig: Rig, vocab_size: int) -> Results:
    """Rows inside a run see only the history up to themselves, and the next step reads the last row's sample."""
    pages = Pages(rig, [19, 4])
    slot_tokens, last_sampled = rig.indices(torch.zeros(pages.num_blocks, BLOCK_TOKENS)), rig.indices([-7] * 3)
    batch = pages.batch([Run(0, 0, 18), Run(1, 0, 3)], padding=1)
    batch.token_ids[:21] = rig.integers(4, 21)
    logits = torch.randn(4, vocab_size, generator=rig.generator)
    logits[:, :4] += 12
    records = [{**PENALTIES, "temperature": 1, "seed": seed, "top_n": 4} for seed in range(4)]
    rows = logit_rows(rig, [Draw(logits[0], record) for record in records], [15, 17, 16, 20], padding=0)
    out = blank_choices(rig, 4)
    rig.ops.load_tokens(batch, last_sampled, slot_tokens)
    rig.ops.sample(rig.matrix(logits, dtype=torch.float32), rows, batch, slot_tokens, last_sampled, out)

    following = pages.batch([Run(1, 3, 4), Run(0, 18, 19)], padding=1)
    following.token_ids[:2] = torch.tensor([-2, -1])
    rig.ops.load_tokens(following, last_sampled, slot_tokens)
    return {
        "sampled": out.token_ids,
        "top logprobs": out.top_logprobs[:, :4],
        "last_sampled": last_sampled,
        "next ids": following.token_ids[:2],
        "slot_tokens": slot_tokens,
    }
