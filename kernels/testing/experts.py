"""Cases for routing tokens to experts, and for summing what the experts give."""

import torch

from lockstep.kernels.routing import Routing
from lockstep.kernels.testing.rig import Mismatch, Results, Rig
from lockstep.kernels.testing.rows import PADDING, ROWS, together_and_alone

# Experts, the number that a token takes, and the rule: DeepSeek-V3's, V2's, Mistral 4's, and groups of odd sizes.
GROUPED = (
    (256, 8, Routing(True, True, groups=8, kept_groups=4, group_top=2, eps=1e-20, scale=2.5)),
    (160, 6, Routing(False, False, groups=8, kept_groups=3, scale=16.0)),
    (30, 5, Routing(True, False, groups=5, kept_groups=2, group_top=2)),
    (6, 2, Routing(True, True, groups=3, kept_groups=1, group_top=2, eps=0.25)),
)


def routing(rig: Rig, experts: int, k: int, rule: Routing, biased: bool = False, scaled: bool = False) -> Results:
    logits = rig.normal(ROWS, experts)
    bias, scales = (rig.put(rig.normal(experts) / 2) if wanted else None for wanted in (biased, scaled))
    logits[0], logits[1], logits[2] = 0, logits[1].round(), logits[2] + 200  # ties, and an exp that would overflow

    def run(rows: slice, count: int) -> Results:
        return _routed(rig, logits[rows], k, rule, bias, scales)

    return together_and_alone(run)


def routing_of_nans(rig: Rig, experts: int, k: int, rule: Routing) -> Results:
    """Later ops index by the experts, so even these rows must name distinct ones that exist."""
    logits = rig.normal(ROWS, experts)
    logits[0], logits[1], logits[2] = torch.nan, -torch.inf, torch.inf
    logits[3, ::2], logits[4, 1:] = torch.nan, -torch.inf
    for row in _routed(rig, logits, k, rule)["experts"].tolist():
        if len(set(row) & set(range(experts))) != k:
            raise Mismatch(f"a row that is not finite was routed to {row}")
    return {}


def _routed(rig: Rig, logits: torch.Tensor, k: int, rule: Routing, *vectors: torch.Tensor | None) -> Results:
    count = len(logits)
    ids, shares = rig.indices(torch.full((count, k), -1), PADDING), rig.put(torch.zeros(count + PADDING, k))
    rig.ops.route(rig.matrix(logits, PADDING, torch.float32), rule, ids, shares, rig.live(count), *vectors)
    return {"experts": ids[:count], "shares": shares[:count]}


def combination(rig: Rig, k: int, width: int) -> Results:
    x, shares = rig.normal(ROWS, k, width), rig.normal(ROWS, k).abs()

    def run(rows: slice, count: int) -> Results:
        out, padded = rig.blank(count + PADDING, width), torch.cat([shares[rows], torch.full((PADDING, k), torch.nan)])
        rig.ops.combine_experts(rig.matrix(x[rows], PADDING), rig.put(padded), out, rig.live(count))
        return {"combined": out[:count]}

    return together_and_alone(run)
