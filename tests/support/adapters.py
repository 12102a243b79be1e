"""LoRA adapters that PEFT itself writes, with values that are the same on every machine."""

import torch

from tests.golden.models import integers
from tests.support.local_model import their_model


def write_adapter(folder, model, trained=True, **options):
    """Gives PEFT's own model with that adapter."""
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(
        their_model(model), LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    )
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name or (trained and "modules_to_save" in name):
                parameter.copy_((integers(folder.name + name, *parameter.shape) - 128) / 1024)
    adapted.save_pretrained(folder)
    return adapted.eval()
