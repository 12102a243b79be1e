"""The shared cases must be able to fail: each of these faults is caught by one of them."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.layouts import Runs
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.catalogue import all_cases
from lockstep.kernels.testing.rig import Mismatch


class LastBitFollowsTheBatch(ReferenceOps):
    def matmul(self, x, weight, out, live, *terms):
        super().matmul(x, weight, out, live, *terms)
        out.view(torch.int32)[-1, -1] ^= int(live) > 16


class WritesPastItsColumns(ReferenceOps):
    def take_rows(self, x, rows, out, live):
        super().take_rows(x, rows, out, live)
        out.as_strided((out.shape[1] + 1,), (1,))[-1] = 0


class WindowTooWide(ReferenceOps):
    def attention(self, q, heads, batch, cache, out, window, *rest):
        super().attention(q, heads, batch, cache, out, window and window + 1)


class IgnoresTheHeadOffset(ReferenceOps):
    def attention(self, q, heads, batch, cache, out, window, *rest):
        super().attention(q, replace(heads, offset=0), batch, cache, out, window)


class StaysCausal(ReferenceOps):
    def attention(self, q, heads, batch, cache, out, window, scoring, ahead):
        super().attention(q, heads, batch, cache, out, window, scoring)


class TurnsByOneAxis(ReferenceOps):
    def rope_and_store(self, *arguments):
        super().rope_and_store(*arguments[:-1])


class AttendsAcrossRuns(ReferenceOps):
    def bidirectional_attention(self, qkv, heads, runs, *rest):
        joined = Runs(runs.starts[[0, int(runs.count)]], runs.count.clamp(max=1))
        super().bidirectional_attention(qkv, heads, joined, *rest)


class PoolsSkippedRows(ReferenceOps):
    def pool(self, x, runs, pooling, out, skips):
        super().pool(x, runs, pooling, out)


class IgnoresGrammars(ReferenceOps):
    def sample(self, logits, rows, *rest):
        super().sample(logits, replace(rows, masked=rows.masked * 0), *rest)


class ReplaysNothing(ReferenceOps):
    def capture(self, step):
        step()
        return lambda: None


@pytest.mark.parametrize(
    ("faulty", "name"),
    [
        (LastBitFollowsTheBatch, "product_by_rows"),
        (WritesPastItsColumns, "selection"),
        (WindowTooWide, "window21"),
        (IgnoresTheHeadOffset, "by_heads(6q2kv64-int16, 2, 5)"),
        (StaysCausal, "pictures_by_chunks"),
        (TurnsByOneAxis, "axes3"),
        (AttendsAcrossRuns, "attended_in_any_company"),
        (PoolsSkippedRows, "pooled"),
        (IgnoresGrammars, "every_rule"),
        (ReplaysNothing, "replayed"),
    ],
)
def test_a_fault_is_caught(faulty, name):
    case = next(case for case in all_cases() if name in case.name)
    case.check(ReferenceOps())
    with pytest.raises(Mismatch):
        case.check(faulty())
