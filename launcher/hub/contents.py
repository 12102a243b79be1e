"""Which of a model's files a launch needs."""

import enum
from collections.abc import Collection

from lockstep.proto.source.names import Locate, adapter_files, config_files, module_files, text_files, weights_to_fetch


class Need(enum.Enum):
    """How much of a model. Each includes the ones before it."""

    CONFIG = enum.auto()
    TOKENIZER = enum.auto()
    WEIGHTS = enum.auto()
    ADAPTER = enum.auto()  # not a model, and includes nothing else


def needed_files(model: str, names: Collection[str], need: Need, locate: Locate) -> list[str]:
    if need is Need.ADAPTER:
        return adapter_files(model, names)
    configs = config_files(model, names, "choose a whole model in the transformers format")
    configs += module_files(model, names, locate, need is Need.WEIGHTS)
    if need is Need.CONFIG:
        return configs
    weights = weights_to_fetch(model, names, locate) if need is Need.WEIGHTS else []
    return list(dict.fromkeys([*configs, *text_files(model, names), *weights]))
