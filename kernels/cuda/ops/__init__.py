"""The op interface on Triton. Sizes here come from shapes; what changes from step to step, kernels read from tensors.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes. Every
integer that follows the batch is therefore exempted in its kernel's `do_not_specialize`.
"""

from lockstep.kernels.cuda.ops.attention import AttentionOps
from lockstep.kernels.cuda.ops.encoders import EncoderOps
from lockstep.kernels.cuda.ops.experts import ExpertOps
from lockstep.kernels.cuda.ops.images import ImageOps
from lockstep.kernels.cuda.ops.latent import LatentOps
from lockstep.kernels.cuda.ops.mamba import MambaOps
from lockstep.kernels.cuda.ops.matmul import MatmulOps
from lockstep.kernels.cuda.ops.ngrams import NgramOps
from lockstep.kernels.cuda.ops.recurrent import RecurrentOps
from lockstep.kernels.cuda.ops.rows import RowOps
from lockstep.kernels.cuda.ops.sampling import SamplingOps
from lockstep.kernels.cuda.ops.sparse import SparseOps
from lockstep.kernels.cuda.ops.streams import StreamOps


class CudaOps(
    SparseOps,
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
    StreamOps,
):
    """`kernels/ops/` documents each op. Kernels run on the calling thread's current device and stream.

    Host tensors need Triton's interpreter. Off a GPU, `capability` and `multiprocessors` say which one to act as.
    """
