"""Adapters that PEFT saved with the embedding and the head."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.copies import check_copies
from lockstep.shard.weights.peft import Adapter
from tests.golden.models import Model, write_model
from tests.support.adapters import write_adapter


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["embed_tokens", "lm_head"]}]
)
def test_copies_are_accepted_until_one_value_differs(tmp_path, tied, options):
    model, folder = (
        write_model(tmp_path / "model", Model("llama", config={"tie_word_embeddings": tied})),
        tmp_path / "a",
    )
    write_adapter(folder, model, trained=False, **options).save_pretrained(folder, save_embedding_layers=True)
    saved = load_file(path := folder / "adapter_model.safetensors")
    saved = {name: tensor.clone() for name, tensor in saved.items()}
    copies = [name for name in saved if "lora_" not in name]
    assert copies

    def check(changes):
        save_file(saved | changes, path)
        with Adapter(folder) as adapter:
            check_copies(adapter, [tmp_path / "deleted", model], ("model.embed_tokens", "lm_head") if tied else ())

    check({})
    check({name: saved[name][:-3].bfloat16() for name in copies})
    for name in copies:
        changed = saved[name].clone()
        changed[-1, -1] += 1e-4
        for tensor in (changed, torch.cat([saved[name], saved[name][:1]])):
            with pytest.raises(StartupError, match=f"has the tensor {name}, which is not the one in"):
                check({name: tensor})
