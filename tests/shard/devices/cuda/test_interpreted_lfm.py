"""LFM3-VL's tower and its gates on each head, through a shard whose device is Triton's interpreter."""

from pathlib import Path

import numpy as np
import pytest

from lockstep.proto.settings import ModelSettings
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.shard import harness
from tests.shard.devices.cuda.ranks import serve
from tests.support.lfm_vision import CELL, IMAGE, their_inputs, write_lfm
from tests.support.vision import chosen, draw, encode, their_logprobs

pytestmark = pytest.mark.triton

UNIT, ROWS = draw(2 * CELL, 2 * CELL), [1, 2, 3, 4]
IDS = [40, *[IMAGE] * len(ROWS), 41, 42]


def test_a_prompt_with_an_image_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=":")
    folder = write_lfm(tmp_path, "lfm3_vl")
    model = ModelSettings(model_id="tiny", path=str(folder), dtype="float16", max_image_patches=4 * len(ROWS))
    stages = harness.Loaded(harness.settings_for(model)).capacity.tower_stages
    prompt = SyntheticChunk(IDS[:-1], [1], sampled_rows=0, targets=IDS[1:], stored_rows=[0, *ROWS, 0])
    step = build_step([prompt], encodes=[encode(UNIT, ROWS, 0, stages)])
    (scored,) = serve(model, harness.numbered([step]), "interpreter")
    expected = chosen(their_logprobs(folder, IDS, **their_inputs(folder, "lfm3_vl", [UNIT])), IDS)
    np.testing.assert_allclose(np.frombuffer(scored.logprobs, np.float32), expected, atol=0.05)
