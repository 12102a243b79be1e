"""From --model-id to a folder or a file on disk. A model that is known to be whole is served without asking the hub."""

import hashlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import cast

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.hub.address import OnDisk, OnHub, parse_address
from lockstep.launcher.hub.cache import Repository
from lockstep.launcher.hub.contents import Need, check_gguf_serves, gguf_parts, held_files
from lockstep.launcher.supervise.child import Child
from lockstep.launcher.supervise.process import Process
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import LogSettings, ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.folder import ModelFolder
from lockstep.proto.source.gguf.choice import part_names
from lockstep.proto.source.gguf.parts import read_header
from lockstep.proto.source.names import CONFIG, adapter_files, config_files, is_weights, list_folder

log = logging.getLogger(__name__)

_HUB_SILENCE_S = 30.0  # where the cache can be served without the hub; else --startup-timeout
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14


def find(flags: Flags, need: Need) -> ModelSettings | None:
    """The model if it is on disk or cached; None if it takes a download."""
    if isinstance(address := parse_address(flags.model_id), OnDisk):
        path = _check_file(address.path, need) if address.path.is_file() else _in_folder(address, need)
        if flags.revision:
            log.warning("--revision is ignored: %s is not on the hub", address.path)
        return ModelSettings(model_id=flags.model_id, path=str(path.absolute()))
    repository = _repository(flags, address)
    cached = repository.find(need)
    if flags.hf_hub_offline and not cached:
        raise StartupError(
            f"{repository} is not wholly in the cache at {repository.cache}, and HF_HUB_OFFLINE forbids "
            "downloading it; unset that, or give a folder"
        )
    return cached and replace(cached, model_id=flags.model_id)


def _repository(flags: Flags, address: OnHub) -> Repository:
    if not (cache := flags.huggingface_hub_cache):
        from huggingface_hub import constants

        cache = constants.HF_HUB_CACHE
    if address.revision and flags.revision not in (None, address.revision):
        raise StartupError(f"{flags.model_id} names another revision than {flags.revision}; give only one")
    revision = address.revision or flags.revision or "main"
    return Repository(Path(os.path.expanduser(cache)).absolute(), address.repository, revision, address.tag)


async def fetch(
    flags: Flags, need: Need, found: ModelSettings | None, *, update: bool = False, scratch: str = ""
) -> ModelSettings:
    """Downloads what `found` lacks or may lack. A cached revision stays at its commit, unless it is to be updated.

    Need.CONFIG takes a `scratch` folder, since the header of a GGUF has no place in the cache.
    """
    if found and (not found.sha or flags.hf_hub_offline):
        return found
    repository = _repository(flags, cast(OnHub, parse_address(flags.model_id)))
    commit = None if update else repository.cached_commit()
    if found and commit and repository.listing(commit):
        return found
    # In a process of its own a download can be stopped at any point, and the hub client's memory goes with it.
    arguments = (str(repository.cache), repository.model_id, repository.revision, repository.tag or "")
    wanted = (commit or repository.revision, need.name, scratch)
    token = {"HF_TOKEN": flags.hf_token} if flags.hf_token else {}
    child = Child(Process("lockstep.launcher.hub.download", *arguments, *wanted, env=token))
    child.send(LogSettings(level=flags.log_level, json=flags.json_output))
    try:
        fetched = await child.result("the download", _HUB_SILENCE_S if found and commit else flags.startup_timeout)
        return replace(fetched, model_id=flags.model_id)
    except StartupError as error:
        if not found:
            raise
        log.warning("The cached commit %s is kept as it is: %s", found.sha, error)
        return found


def _check_file(path: Path, need: Need) -> Path:
    if path.suffix in (".safetensors", ".json"):
        raise StartupError(f"{path} is a file; give --model-id the folder that holds it, with {CONFIG} and the weights")
    check_gguf_serves(str(path), need)
    # A link may lead to one of several parts. In the hub's cache, it is the links that have the parts' names.
    read_header(path := max(path, path.resolve(), key=lambda each: len(part_names(each.name))))
    return path


def _in_folder(address: OnDisk, need: Need) -> Path:
    if parts := gguf_parts(str(folder := address.path), held_files(folder), need, address.tag):
        return _check_file(folder / parts[0], need)
    _check_folder(folder, need)
    return folder


def _check_folder(folder: Path, need: Need) -> None:
    names = list_folder(folder)
    if need is Need.ADAPTER:
        adapter_files(str(folder), names)
        return
    hint = "one of its snapshots/ folders" if "snapshots" in names else "the folder that holds it and the weights"
    config_files(str(folder), names, f"give --model-id {hint}")
    if need is Need.WEIGHTS:
        open_source(folder).weight_files()


def with_other_weights(model: ModelSettings, weights: Path) -> list[Path]:
    """For --weights-cache-override: the weights in this folder, and the model's other files."""
    ModelFolder(weights).weight_files()
    sources = [weights.absolute() / name for name in list_folder(weights) if is_weights(name)]
    return sources + [path for path in Path(model.path).iterdir() if not is_weights(path.name)]


def sample_hash(model: Path) -> str:
    """Tells nodes whether they hold the same model, wherever each keeps it. Samples the weights, so it is quick."""
    source = open_source(model)
    digest = hashlib.sha256(json.dumps(source.config(), sort_keys=True).encode())
    for path in source.weight_files():
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(f"{size}".encode())
                for sample in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}; download it again") from None
    return digest.hexdigest()[:12]
