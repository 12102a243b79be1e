"""The vision towers that are served, by the `model_type` of the whole model."""

from collections.abc import Callable

from lockstep.shard.model.families import siglip
from lockstep.shard.model.families.reading import Vision
from lockstep.shard.model.vision.tower import TowerSpec

TOWERS: dict[str, Callable[[Vision], TowerSpec]] = {
    "idefics3": siglip.idefics3,
    "smolvlm": siglip.idefics3,
}
