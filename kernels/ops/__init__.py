"""The op interface: all that a model needs from a device.

One rule binds every backend: the schedule may follow the batch, but the order in which one output is summed may not.
A row's result depends on that row's inputs alone, and a column's not on which other columns the weight holds.

Ops write into buffers that the caller owns and read per-step values from tensors, so a captured step can be replayed.
`live` is an int32 tensor of one element: rows from that index on are padding. Padding may hold anything, NaN too; an
op may skip it or write garbage to the same rows of `out`, and touches nothing else on its behalf.

Each op is declared once, in the file of its subject. `testing/checked.py` enforces the annotations, and the C++ op of
the same name gets the arguments in the declared order, with each bundle of `layouts.py` spread into its fields. An
annotation is:

- A tensor's type and shape, such as `f32[T, N]`, or several joined by `|`. `act` is the backend's `activation_dtype`.
  A capital letter is one size throughout a call, `_` is any size, and anything else is an expression. A tensor is
  contiguous, except that in an `act` or a `strided` one only the last dimension must be.
- Or a condition on the arguments, which must hold unless this one is None.
"""

from lockstep.kernels.ops.attention import AttentionOps
from lockstep.kernels.ops.encoders import EncoderOps
from lockstep.kernels.ops.experts import ExpertOps
from lockstep.kernels.ops.images import ImageOps
from lockstep.kernels.ops.latent import LatentOps
from lockstep.kernels.ops.mamba import MambaOps
from lockstep.kernels.ops.matmul import MatmulOps
from lockstep.kernels.ops.ngrams import NgramOps
from lockstep.kernels.ops.recurrent import RecurrentOps
from lockstep.kernels.ops.rows import RowOps
from lockstep.kernels.ops.sampling import SamplingOps
from lockstep.kernels.ops.sparse import SparseOps
from lockstep.kernels.ops.streams import StreamOps


class Ops(
    AttentionOps,
    EncoderOps,
    ExpertOps,
    ImageOps,
    LatentOps,
    MambaOps,
    MatmulOps,
    NgramOps,
    RecurrentOps,
    RowOps,
    SamplingOps,
    SparseOps,
    StreamOps,
):
    """Every op, and what a backend has besides."""
