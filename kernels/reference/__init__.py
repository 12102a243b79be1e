"""Every op in plain PyTorch, written to be read: what the tests and the GPU self-test compare a backend with.

Sums are taken in float64, so that the reference's own rounding is negligible beside a backend's. It never serves.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent
from lockstep.kernels.reference.attention import AttentionOps
from lockstep.kernels.reference.latent import LatentOps
from lockstep.kernels.reference.mamba import MambaOps
from lockstep.kernels.reference.matmul import MatmulOps
from lockstep.kernels.reference.ngrams import NgramOps
from lockstep.kernels.reference.recurrent import RecurrentOps
from lockstep.kernels.reference.rows import RowOps
from lockstep.kernels.reference.sampling import SamplingOps, uniform
from lockstep.kernels.reference.sparse import SparseOps
from lockstep.kernels.reference.streams import StreamOps

__all__ = ["ReferenceOps", "uniform"]


class ReferenceOps(
    RowOps, MatmulOps, AttentionOps, LatentOps, MambaOps, RecurrentOps, SamplingOps, SparseOps, NgramOps, StreamOps
):
    """`kernels/ops/` documents each op. On `meta`, wrap it in `CheckedOps`."""

    activation_dtype = torch.float32
    skips_padding = True

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def reserve(self, extent: Extent) -> None:
        """The reference keeps no scratch memory."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step
