"""Gemma's and Mistral's towers: against transformers, on three shards, and against their stored bits."""

import pytest
import torch
from tokenizers import Tokenizer

from lockstep.proto.runtime.errors import StartupError
from tests.golden.test_families import digest
from tests.golden.test_golden import assert_golden
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.gemma_and_pixtral import IMAGE, MODELS, their_inputs, their_scores, write_model
from tests.support.vision import chosen, draw, our_logprobs

# Sizes that the processors leave alone.
SIZES = {"gemma3": [(24, 24)] * 2, "gemma4": [(42, 60), (84, 30)], "mistra": [(12, 28), (20, 8)]}


def lookaheads(ids):
    return [
        next(n for n, later in enumerate([*ids[at + 1 :], 0]) if {token, later} != {IMAGE})
        for at, token in enumerate(ids)
    ]


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_with_the_stored_bits_however_the_work_is_cut(tmp_path, name):
    folder, units = write_model(tmp_path, name), [draw(*size, str(at)) for at, size in enumerate(SIZES[name[:6]])]
    (first, second), inputs = their_inputs(name, units)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(f"Is{first}or{second}a cat?").ids
    expected = chosen(their_scores(folder, name, ids, inputs), ids)
    mirrored = chosen(
        their_scores(folder, name, ids, their_inputs(name, [unit[::-1].copy() for unit in units])[1]), ids
    )
    assert (mirrored - expected).abs().max() > 0.2, "too dull a tower to show a fault"

    ahead, hashes = lookaheads(ids), {}
    between = [at for at in range(1, len(ids) - 1) if not ahead[at - 1]]
    for arithmetic, kv_cache_dtype, tolerance in (("float", "float32", 1e-3), ("integer", None, 2e-2)):
        settings = {"arithmetic": arithmetic, "kv_cache_dtype": kv_cache_dtype, "lookaheads": ahead}
        found = our_logprobs(folder, ids, units, **settings)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        hashes[arithmetic] = digest(found)
    assert torch.equal(our_logprobs(folder, ids, units, 3, between[::4], stages_at_once=1, **settings), found)
    assert_golden(f"{name} with images", hashes)


def test_bounds_with_nothing_between_them_are_refused(tmp_path):
    tensors, name = read_tensors(write_model(tmp_path, "gemma4-clipped")), "encoder.layers.1.mlp.up_proj.output_min"
    write_tensors(tmp_path, tensors | {f"model.vision_tower.{name}": torch.tensor(9.0)})
    with pytest.raises(StartupError, match=f"{name} is 9.0, and .* nothing lies between"):
        our_logprobs(tmp_path, [5, 6], [])
