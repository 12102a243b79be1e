"""SigLIP and Idefics3's projector: against transformers, on three shards, and against their stored bits."""

import pytest
import torch

from tests.golden.models import integers
from tests.golden.test_families import digest
from tests.golden.test_golden import assert_golden
from tests.support.vision import FIRST_SPECIAL_ID, TILE, chosen, draw, our_logprobs, their_logprobs, write_idefics3

TEXT = [int(each) + 100 for each in integers("ids", 12)]
IDS = [*TEXT[:3], *[FIRST_SPECIAL_ID] * 9, TEXT[3], *[FIRST_SPECIAL_ID] * 9, *TEXT[4:]]
UNITS = [draw(TILE, TILE, name) for name in ("one", "two")]


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_matches_transformers_with_the_stored_bits_however_the_work_is_cut(tmp_path, kind):
    from transformers import Idefics3ImageProcessorPil

    folder = write_idefics3(tmp_path, kind)
    processor = Idefics3ImageProcessorPil.from_pretrained(folder, do_resize=False, do_image_splitting=False)
    pixel_values = processor([UNITS], return_tensors="pt")["pixel_values"]
    expected = chosen(their_logprobs(folder, IDS, pixel_values=pixel_values), IDS)
    swapped = chosen(their_logprobs(folder, IDS, pixel_values=pixel_values.flip(1)), IDS)
    assert (swapped - expected).abs().max() > 0.2, "too dull a tower to show a fault"
    hashes = {}
    for arithmetic, kv_cache_dtype, tolerance in (("float", "float32", 1e-3), ("integer", None, 2e-2)):
        settings = {"arithmetic": arithmetic, "kv_cache_dtype": kv_cache_dtype}
        found = our_logprobs(folder, IDS, UNITS, **settings)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        assert torch.equal(our_logprobs(folder, IDS, UNITS, 3, cuts=(7, 16), stages_at_once=1, **settings), found)
        hashes[arithmetic] = digest(found)
    assert_golden(kind, hashes)
