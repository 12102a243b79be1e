"""What a launch serves beside its model: a draft model and LoRA adapters."""

import os
from dataclasses import dataclass, replace

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cli.options import UsageError
from lockstep.launcher.hub import models
from lockstep.launcher.hub.contents import Need
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import MTP, SELF, AdapterSettings, ModelSettings

_SPARE_SLOTS = 2


@dataclass(frozen=True)
class Companions:
    draft_model: ModelSettings | None
    adapters: AdapterSettings


async def find_companions(flags: Flags, model: ModelSettings, need: Need, scratch: str = "") -> Companions:
    """`need` is how much of the draft model. Adapters are small, and the memory plan reads them whole."""
    draft = None
    if flags.draft_model:
        draft = (
            replace(model, model_id=flags.draft_model)
            if flags.draft_model in (MTP, SELF)
            else await _get(flags, "--draft-model", flags.draft_model, need, scratch)
        )
    paths = {
        name: (await _get(flags, "--lora-adapters", source, Need.ADAPTER)).path
        for name, source in _listed(flags).items()
    }
    if not flags.update_dir:
        return Companions(draft, AdapterSettings(paths=paths, slots=len(paths)))
    slots = len(paths) + _SPARE_SLOTS if flags.max_loras is None else max(flags.max_loras, len(paths))
    root = os.path.abspath(flags.update_dir)
    return Companions(draft, AdapterSettings(paths=paths, slots=slots, max_rank=flags.max_lora_rank, update_dir=root))


def _listed(flags: Flags) -> dict[str, str]:
    listed: dict[str, str] = {}
    for entry in filter(None, map(str.strip, (flags.lora_adapters or "").split(","))):
        name, named, source = map(str.strip, entry.partition("="))
        name, source = (name, source) if named else (_split_revision(entry)[0], entry)
        if not name or not source or name in listed or name in (flags.served_model_name or (flags.model_id,)):
            raise UsageError(
                f"--lora-adapters has {entry!r}; give each adapter a name of its own, as id, id@revision or name=folder"
            )
        listed[name] = source
    return listed


def _split_revision(source: str) -> tuple[str, str | None]:
    model_id, _, revision = (source, "", "") if os.path.exists(os.path.expanduser(source)) else source.partition("@")
    return model_id, revision or None


async def _get(flags: Flags, flag: str, source: str, need: Need, scratch: str = "") -> ModelSettings:
    model_id, revision = _split_revision(source)
    own = replace(flags, model_id=model_id, revision=revision)
    try:
        return await models.fetch(own, need, models.find(own, need), scratch=scratch)
    except StartupError as error:
        raise StartupError(f"{flag}: {str(error).replace('--model-id', flag)}") from None
