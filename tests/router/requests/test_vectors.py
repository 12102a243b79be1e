"""Unit length, sigmoid and softmax, against float64."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.proto.source.task import Task
from lockstep.router.errors import GenerationError
from lockstep.router.requests.pool_request import PoolRequest
from lockstep.router.requests.vectors import finish

EMBEDDER, CLASSIFIER = Task(kind="embed", normalize=True), Task(kind="classify", activation="softmax")
SCALES = np.float32([0, 1e-3, 1, 10, 100, 1e30] * 200)[:, None]
ROWS = np.random.default_rng(0).standard_normal((len(SCALES), 96), np.float32) * SCALES
DOUBLES = torch.from_numpy(ROWS).double()
UNIT = torch.nn.functional.normalize(DOUBLES)


def finished(rows, task, **fields):
    return asyncio.run(finish(bytearray(rows.tobytes()), rows.shape[1], PoolRequest(inputs=[], **fields), task))


@pytest.mark.parametrize(
    ("task", "fields", "expected"),
    [
        (EMBEDDER, {}, UNIT),
        (EMBEDDER, {"normalize": False}, DOUBLES),
        (replace(EMBEDDER, dimensions=8), {}, UNIT[:, :8]),
        (CLASSIFIER, {}, DOUBLES.softmax(1)),
        (CLASSIFIER, {"activation": "sigmoid"}, DOUBLES.sigmoid()),
        (CLASSIFIER, {"activation": "none"}, DOUBLES),
    ],
)
def test_each_row_is_right_to_its_last_bit_and_the_same_alone(task, fields, expected):
    together = finished(ROWS, task, **fields)
    np.testing.assert_array_max_ulp(together, expected.float().numpy(), 1)
    for row in (0, 2, 3, len(ROWS) - 2):
        assert finished(ROWS[row : row + 1], task, **fields).tobytes() == together[row].tobytes()


def test_an_output_that_is_not_finite_fails_by_its_index():
    rows = ROWS.copy()
    rows[1000, 5] = np.nan
    with pytest.raises(GenerationError, match="input 1000 is not finite"):
        finished(rows, EMBEDDER)
