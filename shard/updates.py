"""New weights and adapters while serving. A folder is read and checked whole before any of it replaces anything."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.confinement import confined_files
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import Helper
from lockstep.proto.shard_pb2 import Change
from lockstep.proto.source import open_source
from lockstep.proto.source.interface import TensorLocation
from lockstep.shard.model.config import load_config
from lockstep.shard.model.model import Model
from lockstep.shard.planning.planner import Planner
from lockstep.shard.weights.checkpoint import Checkpoint, is_vision
from lockstep.shard.weights.copies import check_copies
from lockstep.shard.weights.detection import MatrixType, matrix_types
from lockstep.shard.weights.loader import Loader
from lockstep.shard.weights.mapped import MappedTable
from lockstep.shard.weights.peft import Adapter


class _StagedAdapter:
    """Held in memory, so its files no longer matter."""

    def __init__(self, folder: Path, slot: int, model: Model, bases: list[Path]) -> None:
        assert model.lora
        self._slot, self._ops = slot, model.ops
        with Adapter(folder, vision=bool(model.config.tower)) as files, files.hashing() as digest:
            self._matrices, names = list(model.lora.read(files)), model.config.names
            check_copies(files, bases, (names.embedding, *names.head) if model.config.tied else ())
            self.digest = files.identity(digest())

    def confirm(self) -> None:
        pass

    def write(self) -> None:
        for matrix, weight in self._matrices:
            self._ops.pack(matrix, into=weight.of_expert(self._slot))


class _WatchedCheckpoint(Checkpoint):
    def rehash(self) -> str:
        """Takes the files as they are now."""
        self._opened_as = self._versions()
        with self.hashing() as digest:
            return digest()

    def _versions(self) -> dict[BinaryIO, int]:
        # A copy can keep a file's mtime, but nothing can keep its ctime.
        return {file: os.fstat(file.fileno()).st_ctime_ns for file in {each.file for each in self.tensors.values()}}


class _StagedWeights:
    """Too large to hold twice, so they are read again to be written. Their files stay open, and may be deleted."""

    def __init__(self, folder: Path, first: Path, model: Model, held: ExitStack) -> None:
        """`first` has the launch's weights."""
        locate = partial(_with_tower, folder, first) if model.config.tower else None
        self._model, self.files = model, held.enter_context(_WatchedCheckpoint(folder, locate, vision=bool(locate)))
        _check_types(self.files, model.config.formats.types)
        with self.files.hashing() as digest:
            self._load(None)
            self.digest = digest()

    def confirm(self) -> None:
        """Raises StartupError unless the files still hold what was checked. They may have been touched."""
        with suppress(StartupError):
            return self.files.check_unchanged()
        if self.files.rehash() != self.digest:
            raise _changed(self.files.folder)

    def write(self) -> None:
        try:
            self._load(self._model.ops)
        finally:
            self.files.check_unchanged()  # which explains any other error

    def _load(self, ops: Ops | None) -> None:
        """Without ops, it only reads."""
        by_source = self._model.weights.by_source
        loader = Loader(self.files, list(by_source), self._model.config.formats.published)
        for source, loaded in by_source.items():
            if ops:
                loader.load(source, ops, loaded)
            elif isinstance(loaded, MappedTable):
                loaded.check_fits(loader.read(source)[0])
            else:
                loader.read(source)


class Updater:
    """One thread at a time. Steps may run beside it."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._staged: tuple[Change, _StagedAdapter | _StagedWeights] | None = None
        self._held = ExitStack()
        self._known_configs = [open_source(planner.settings.model.path).config()]  # and the latest respelling
        self._bases = [Path(planner.settings.model.path)]  # and the folder of the latest weights

    def stage(self, change: Change, model: Model) -> str:
        """Gives the digest of what the folder holds, or raises StartupError. With that digest, it is the last check."""
        try:
            if self._staged and self._staged[0] == change:
                self._staged[1].confirm()
            else:
                self._drop()
                staged = self._read(change, model)
                self._staged = Change(folder=change.folder, slot=change.slot, digest=staged.digest), staged
        except BaseException:
            self._drop()
            raise
        return self._staged[1].digest

    def apply(self, change: Change, model: Model, between_steps: AbstractContextManager[object]) -> str:
        """Like `stage`, and writes the slot. After a StartupError, that may hold a mixture."""
        digest = self.stage(change, model)
        assert self._staged
        staged = self._staged[1]
        try:
            with between_steps:
                try:
                    staged.write()
                except StartupError:  # the files may only have been touched, or deleted
                    staged.confirm()
                    staged.write()
            if isinstance(staged, _StagedWeights):
                self._bases[1:] = [Path(change.folder)] if change.folder else []
                if model.on_update:
                    self._held.pop_all()
                    model.on_update(staged.files)
        finally:
            self._drop()
        return digest

    def _read(self, change: Change, model: Model) -> _StagedAdapter | _StagedWeights:
        settings = self._planner.settings
        folder = Path(change.folder or settings.model.path)
        if not change.listed:
            confined_files(folder, (".json", ".safetensors", ".gguf"), settings.adapters.update_dir)
        if not change.slot:
            self._check_config(folder)
        staged = (
            _StagedAdapter(folder, change.slot, model, self._bases)
            if change.slot
            else _StagedWeights(folder, self._bases[0], model, self._held)
        )
        if (change.digest if change.folder else model.weights.digest) not in ("", staged.digest):
            raise _changed(folder)
        return staged

    def _check_config(self, folder: Path) -> None:
        """A folder with none holds weights for the launch's."""
        source = open_source(folder)
        if not source.has("config") or (stored := source.config()) in self._known_configs:
            return
        planner, settings = self._planner, self._planner.settings
        with Helper() as transformers:
            model = replace(settings.model, path=str(folder), images=bool(planner.config.tower))
            config = load_config(model, settings.limits.max_total_tokens, transformers.resolve_config, planner.on_cpu)
        if (config.digest, config.max_positions) != (planner.config.digest, planner.config.max_positions):
            differing = (name for name, value in vars(config).items() if value != vars(planner.config)[name])
            raise StartupError(
                f"the config in {folder} differs from the launch's in its {next(differing)}; only weights can change "
                "while serving, so restart, or fix their type with --dtype"
            )
        if config.tower and config.tower_digest != planner.config.tower_digest:
            raise StartupError(
                f"the vision_config or the image processor in {folder} differs from the launch's; only weights can "
                "change while serving, so restart"
            )
        self._known_configs[1:] = [stored]

    def _drop(self) -> None:
        self._held.close()
        self._staged = None


def _with_tower(folder: Path, first: Path, files: ExitStack) -> list[TensorLocation]:
    """A trainer of the language model alone saves no tower. The launch's then serves."""
    own = open_source(folder).tensors(files)
    if any(is_vision(each.name) for each in own):
        return own
    return own + [each for each in open_source(first).tensors(files) if is_vision(each.name)]


def _check_types(files: Checkpoint, launched: Mapping[str, MatrixType]) -> None:
    """The memory of each matrix was laid out for its type."""
    found = matrix_types(files.tensors.values())
    if differing := [name for name in found.keys() | launched.keys() if found.get(name) != launched.get(name)]:
        raise StartupError(
            f"{min(differing)} in {files.folder} is not quantized as it was at the launch; "
            "start again with these weights"
        )


def _changed(folder: Path) -> StartupError:
    return StartupError(f"the files in {folder} changed after they were checked; load them again once they are whole")
