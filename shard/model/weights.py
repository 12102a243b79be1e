"""A rank's weights on its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lockstep.kernels.ops import Ops
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.formats import Formats
from lockstep.shard.weights.loader import Loader
from lockstep.shard.weights.mapped import MappedTable
from lockstep.shard.weights.sources import Source


@dataclass(frozen=True)
class ModelWeights:
    by_source: Mapping[Source, Any]
    digest: str = ""  # of the checkpoint that they were first loaded from, so equal on every rank

    @cached_property
    def _mapped(self) -> list[MappedTable]:
        return [each for each in self.by_source.values() if isinstance(each, MappedTable)]

    def check_unchanged(self) -> None:
        """Raises StartupError if a file that steps read has been written."""
        for table in self._mapped:
            table.check_unchanged()


def load_weights(
    sources: Sequence[Source], formats: Formats, path: str | Path, ops: Ops, tower: Sequence[Source] = ()
) -> ModelWeights:
    with Checkpoint(Path(path), vision=bool(tower)) as checkpoint, checkpoint.hashing() as digest:
        return ModelWeights(_load([*sources, *tower], formats, checkpoint, ops), digest())


def load_draft_weights(
    sources: Sequence[Source], formats: Formats, path: str | Path, ops: Ops, target: ModelWeights
) -> ModelWeights:
    """They decide no answer, so they have no digest. The target's stand in for any that are not among `sources`."""
    with Checkpoint(Path(path)) as checkpoint:
        return ModelWeights({**target.by_source, **_load(sources, formats, checkpoint, ops)})


def _load(sources: Sequence[Source], formats: Formats, checkpoint: Checkpoint, ops: Ops) -> dict[Source, Any]:
    loader = Loader(checkpoint, sources, formats.published)
    return {source: loader.load(source, ops) for source in sources}
