"""New weights and adapters while serving. A folder is read and checked whole before any of it replaces anything."""

import os
from dataclasses import replace
from pathlib import Path

from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.runtime.pretrained import Helper
from lockstep.proto.shard_pb2 import Change
from lockstep.shard.model.config import load_config
from lockstep.shard.model.decoder import Decoder
from lockstep.shard.planning.planner import Planner
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Loader
from lockstep.shard.weights.peft import Adapter


class Updater:
    """One thread at a time. Steps may run beside `stage`, and not beside `apply`."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._staged: tuple[Change, Checkpoint] | None = None  # its files stay open, so they may be deleted meanwhile
        self._known_config = read_json(Path(planner.settings.model.path, "config.json"))

    def stage(self, change: Change, model: Decoder) -> str:
        """Gives the digest of what the folder holds, or raises StartupError."""
        self._drop()
        folder, settings = Path(change.folder), self._planner.settings.adapters
        if not change.listed:
            _confine(folder, settings.update_dir)
        if not change.slot:
            self._check_config(folder)
        files = Adapter(folder) if change.slot else Checkpoint(folder)
        self._staged = change, files
        try:
            with files.hashing() as digest:
                self._load(model, None)
                return files.identity(digest()) if isinstance(files, Adapter) else digest()
        except BaseException:
            self._drop()
            raise

    def apply(self, change: Change, model: Decoder) -> None:
        assert self._staged and self._staged[0] == change, "the router stages a change first"
        self._load(model, model.ops)
        self._staged[1].check_unchanged()
        self._drop()

    def _load(self, model: Decoder, ops: Ops | None) -> None:
        """Without ops, it only reads."""
        assert self._staged
        change, files = self._staged
        if isinstance(files, Adapter):
            assert model.lora
            for matrix, weight in model.lora.read(files):
                if ops:
                    ops.pack(matrix, into=weight.of_expert(change.slot))
            return
        loader = Loader(files, list(model.weights.by_source), model.config.formats.published)
        for source, loaded in model.weights.by_source.items():
            loader.load(source, ops, loaded) if ops else loader.read(source)

    def _check_config(self, folder: Path) -> None:
        """A folder with none holds weights for the launch's."""
        if not (folder / "config.json").exists() or (stored := read_json(folder / "config.json")) == self._known_config:
            return
        planner, settings = self._planner, self._planner.settings
        with Helper() as transformers:
            model, length = replace(settings.model, path=str(folder)), settings.limits.max_total_tokens
            config = load_config(model, length, transformers.resolve_config, planner.on_cpu)
        if config.digest != planner.config.digest:
            differing = (name for name, value in vars(config).items() if value != vars(planner.config)[name])
            raise StartupError(
                f"the config in {folder} differs from the launch's in its {next(differing)}; only weights can change "
                "while serving, so restart, or fix their type with --dtype"
            )
        self._known_config = stored

    def _drop(self) -> None:
        if self._staged:
            self._staged[1].__exit__()
        self._staged = None


def _confine(folder: Path, root: str | None) -> None:
    """The folder and every file in it that could be read must resolve inside --update-dir."""

    def check(path: Path) -> None:
        if not root or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
            raise StartupError(f"{path} leads outside --update-dir; put the files themselves in a folder inside it")

    check(folder)
    try:
        paths = [path for path in folder.iterdir() if path.suffix in (".json", ".safetensors")]
    except OSError as error:
        raise StartupError(f"cannot read the folder {folder}: {error.strerror}; check the path") from None
    for path in paths:
        check(path)
        if not path.is_file():
            raise StartupError(f"{path} is not a file; save the weights again")
