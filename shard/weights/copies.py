"""PEFT may save the embedding and the head beside an adapter. It is served if it left them as they were."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.checkpoint import PIECE_BYTES, WIDE_DTYPES, Checkpoint, Stored, unwrapped
from lockstep.shard.weights.peft import FROZEN, Adapter
from lockstep.shard.weights.readers import PACKED_SUFFIXES

HOLDERS = r"\.(base_layer|original_module|modules_to_save(\.default)?)\."  # that PEFT puts around a module


def check_copies(adapter: Adapter, folders: Sequence[Path], tied: Collection[str]) -> None:
    """`folders` have the weights that it may have been trained on, and `tied` names the modules that are one."""
    if not adapter.copies:
        return
    with ExitStack() as files:
        bases = []
        for folder in folders:
            with suppress(StartupError):  # a trainer deletes its older checkpoints
                bases.append(files.enter_context(Checkpoint(folder, vision=True)))
        for copy in adapter.copies:
            if not any(_holds(base, copy, {unwrapped(name) for name in tied}) for base in bases):
                raise StartupError(
                    f"the adapter in {adapter.folder} has the tensor {copy.name}, which is not the one in "
                    f"{folders[-1]}; trained modules_to_save and added tokens are not supported, so merge the adapter "
                    "into the weights"
                )


def _holds(base: Checkpoint, copy: Stored, tied: set[str]) -> bool:
    module, _, leaf = re.sub(HOLDERS, ".", unwrapped(copy.name)).rpartition(".")
    names = [module, *(tied if module in tied else ())]
    original = next(filter(None, (base.get(f"{name}.{leaf}") for name in names)), None)
    if (original and original.dtype_name not in WIDE_DTYPES) or any(base.get(module + end) for end in PACKED_SUFFIXES):
        return FROZEN in copy.name  # it cannot be compared with a quantized one, but PEFT does not train it
    # Resizing a model to its tokenizer drops the rows of padding, and is what makes PEFT save the copies.
    if not original or copy.shape[1:] != original.shape[1:] or copy.shape[:1] > original.shape[:1]:
        return False
    # The trainer may have loaded the model in a narrower type.
    return all(
        any(torch.equal(theirs.float(), ours.to(dtype).float()) for dtype in WIDE_DTYPES.values())
        for theirs, ours in zip(_pieces(copy, copy), _pieces(original, copy), strict=True)
    )


def _pieces(stored: Stored, like: Stored) -> Iterator[Tensor]:
    if len(like.shape) == 2:
        return stored.chunks(range(like.shape[0]), PIECE_BYTES // (4 * like.shape[1] + 1) + 1)
    return iter([stored.read().flatten()[: like.num_bytes // like.dtype.itemsize]])
