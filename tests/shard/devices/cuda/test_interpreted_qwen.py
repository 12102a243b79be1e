"""Qwen's windows, taps and three axes, through a shard whose device is Triton's interpreter."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lockstep.proto.settings import ModelSettings
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.shard import harness
from tests.shard.devices.cuda.ranks import serve
from tests.support.qwen_vision import CELL, END, PAD, START, their_inputs, their_shifts, write_qwen
from tests.support.vision import chosen, draw, encode, their_logprobs

pytestmark = pytest.mark.triton

UNIT, ROWS = draw(2 * CELL, 3 * CELL), [1, 2, 3, 4, 5, 6]
IDS = [40, START, *[PAD] * len(ROWS), END, 41, 42, 43]


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_a_prompt_and_a_decode_step_after_an_image_match_transformers(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    folder = write_qwen(tmp_path, kind)
    model = ModelSettings(model_id="tiny", path=str(folder), dtype="float16", max_image_patches=4 * len(ROWS))
    stages = harness.Loaded(harness.settings_for(model)).capacity.tower_stages
    inputs = their_inputs(folder, IDS, [UNIT])
    shifts = their_shifts(folder, IDS, inputs)
    prompt = SyntheticChunk(IDS[:10], [1], sampled_rows=0, targets=IDS[1:11], shifts=shifts[:10])
    steps = [
        build_step([replace(prompt, stored_rows=[0, 0, *ROWS, 0, 0])], encodes=[encode(UNIT, ROWS, 0, stages)]),
        build_step([SyntheticChunk(IDS[10:11], [1], 10, shifts=shifts[10:11])]),
    ]
    scored, decoded = serve(model, harness.numbered(steps), "interpreter")

    ids = [*IDS[:11], *harness.ids(decoded)]
    found = np.frombuffer(scored.logprobs + decoded.logprobs, np.float32)
    np.testing.assert_allclose(found, chosen(their_logprobs(folder, ids, **inputs), ids), atol=0.05)
