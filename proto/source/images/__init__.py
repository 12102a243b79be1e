"""Whether a model reads images, and how. The launcher, the router and the shards all read it here."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.fields import Fields, with_overrides
from lockstep.proto.source.images.gemma import gemma3, gemma4
from lockstep.proto.source.images.idefics3 import idefics3
from lockstep.proto.source.images.lfm import lfm2, lfm3
from lockstep.proto.source.images.pixtral import pixtral
from lockstep.proto.source.images.processor import ImageFiles, ImageProcessor
from lockstep.proto.source.images.qwen import qwen
from lockstep.proto.source.interface import ModelSource
from lockstep.proto.source.task import read_task

# By the `model_type` of the whole model.
PROCESSORS: dict[str, Callable[[ImageFiles], ImageProcessor]] = {
    "idefics3": idefics3,
    "smolvlm": idefics3,
    "lfm2_vl": lfm2,
    "lfm3_vl": lfm3,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4_unified": gemma4,
    "mistral3": pixtral,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), qwen),
}


def read_image_processor(settings: ModelSettings) -> ImageProcessor | None:
    """None if the launch serves only text."""
    source = open_source(settings.path)
    config = Fields(with_overrides(source.config(), settings.config_overrides))
    read = PROCESSORS.get(config.text("model_type", ""))
    if not (settings.images and read and config.has("vision_config")) or read_task(settings).kind != "generate":
        return None
    image_processor, processor = source.processor_configs()
    if not image_processor.values or _lacks_tower(source):
        return None
    return read(ImageFiles(config, image_processor, processor, settings.max_image_patches))


def _lacks_tower(source: ModelSource) -> bool:
    """A fine-tune for text often keeps the tower's config and drops its weights. A plan may have no weights at all."""
    with suppress(StartupError), ExitStack() as files:
        return not any("vision" in each.name or "visual" in each.name for each in source.tensors(files))
    return False
