"""The checkpoint has the last word on whether the head is the embedding."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.tying import stored_apart


def with_stored_head(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Untied, if the folder holds a head that differs from its embedding."""
    if spec.tied:
        # A plan may be made before the weights are there. What else is wrong with them is for the loader to say.
        with suppress(StartupError), Checkpoint(folder) as checkpoint:
            embedding, heads = spec.names.embedding, spec.names.head
            return replace(spec, tied=not any(stored_apart(checkpoint, head, embedding) for head in heads))
    return spec
