"""A LoRA adapter as PEFT saves it."""

import hashlib
import math
import re
from functools import partial
from pathlib import Path

from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.folder import read_safetensors
from lockstep.shard.weights.checkpoint import WIDE_DTYPES, Checkpoint, is_vision, unwrapped

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
FROZEN = ".base_layer."  # in the names of an adapted module's own tensors
UNSERVED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
)
CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(Checkpoint):
    def __init__(self, folder: Path, vision: bool = False) -> None:
        config = Fields(read_json(folder / ADAPTER_CONFIG), source=str(folder / ADAPTER_CONFIG))
        _check_served(config, folder)
        super().__init__(folder, partial(read_safetensors, folder / ADAPTER_WEIGHTS), vision)
        try:
            self.copies = [  # of the model's own tensors: see `copies.py`
                stored.require(WIDE_DTYPES)
                for name, stored in self.tensors.items()
                if name.endswith((".weight", ".bias")) and ".lora_" not in name
            ]
            self.ranks = self._find_ranks()  # by module, without its wrappers
            self._scales = {
                unwrapped(name): _scale(config, name, self.ranks[unwrapped(name)]) for name in self._modules()
            }
        except BaseException:
            self.__exit__()
            raise

    def read(self, module: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        """As float32: [rank, inputs], and [outputs, rank] with the scale in it."""
        down, up = (self.find(module + end, None) for end in (DOWN, UP))
        if (up.shape[0], down.shape[1]) != (outputs, inputs):
            raise StartupError(
                f"the adapter in {self.folder} makes {module} {up.shape[0]} x {down.shape[1]}, but the model's is "
                f"{outputs} x {inputs}; choose an adapter that was trained on this model"
            )
        return down.read_floats(), up.read_floats() * self._scales[module]

    def identity(self, tensors_digest: str) -> str:
        return hashlib.sha256(repr((tensors_digest, sorted(self._scales.items()))).encode()).hexdigest()[:32]

    def _modules(self) -> list[str]:
        return [name.removesuffix(DOWN) for name in self.tensors if name.endswith(DOWN)]

    def _find_ranks(self) -> dict[str, int]:
        ranks, modules = {}, self._modules()
        known = {module + end for module in modules for end in (DOWN, UP)} | {each.name for each in self.copies}
        if unknown := self.tensors.keys() - known:
            raise StartupError(
                f"the adapter in {self.folder} has the tensor {min(unknown)}, which is not supported; "
                "train LoRA on linear layers alone, or merge the adapter into the weights"
            )
        if not modules:
            raise StartupError(f"the adapter in {self.folder} has no weights for the language model; save it again")
        for module in modules:
            down, up = (self.find(module + end, None).require(WIDE_DTYPES).shape for end in (DOWN, UP))
            if len(down) > 2:
                raise StartupError(
                    f"the adapter in {self.folder} targets the convolution {module}, which is not supported; "
                    "merge it into the weights" + ", or pass --no-images" * is_vision(module)
                )
            if not (len(down) == len(up) == 2 and down[0] == up[1] > 0):
                raise StartupError(
                    f"the two matrices of {module} in {self.folder} differ in rank; save the adapter again"
                )
            ranks[unwrapped(module)] = down[0]
        return ranks


def _check_served(config: Fields, folder: Path) -> None:
    start = str(config.values.get("init_lora_weights"))
    unserved = [
        *(
            f"{key} {value}"
            for key, usual in (("peft_type", "LORA"), ("bias", "none"))
            if (value := config.text(key, usual)) != usual
        ),
        *(key for key in UNSERVED if config.values.get(key)),
        *[f"init_lora_weights {start}"] * start.startswith(CHANGE_THE_BASE),
    ]
    if unserved:
        raise StartupError(
            f"the adapter in {folder} uses {unserved[0]}, which is not supported; merge it into the weights"
        )


def _scale(config: Fields, tensor_module: str, rank: int) -> float:
    module, alphas = tensor_module.removeprefix("base_model.model."), config.child("alpha_pattern")
    try:
        key = next((key for key in alphas.values if re.match(rf"(.*\.)?({key})$", module)), None)
    except re.error:
        raise config.invalid("alpha_pattern", "an object whose keys are regular expressions") from None
    alpha = config.number("lora_alpha", 8) if key is None else alphas.number(key)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
