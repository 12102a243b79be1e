"""The bundles that the ops of latent attention take. `ops/__init__.py` explains the annotations."""

from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import MAX_HEAD_DIM, Heads

MAX_LATENT_DIM, MAX_ROPE_DIM = MAX_HEAD_DIM, 64


@dataclass(frozen=True)
class LatentHeads:
    """A rank's query heads. All of them read one row a token: its latent, then the key dimensions that rope turns."""

    query: Annotated[int, "query > 0"]
    latent: Annotated[int, "latent % 16 == 0 and 0 < latent <= MAX_HEAD_DIM"]
    plain: Annotated[int, "plain >= 0"]  # a query head's first dimensions, which rope leaves alone
    rope: Annotated[int, f"rope % 2 == 0 and 0 < rope <= {MAX_ROPE_DIM}"]  # and its last

    @property
    def dim(self) -> int:
        return self.plain + self.rope

    @property
    def row(self) -> int:
        return self.latent + self.rope

    @property
    def extent(self) -> Heads:
        """Heads that need as much scratch memory."""
        return Heads(self.query, 1, self.latent, self.query)


@dataclass(frozen=True)
class LatentCache:
    """One layer's rows, in the types that a `KvCache` may have. The order within a block is the backend's.

    A cache of codes has two scales for each token: its latent's, and that of its rope dimensions. Those may have
    equalizers, as a `KvCache`'s keys do: `store_latent` multiplies them into the row, and divides the queries by them.
    """

    data: Annotated[Tensor, "kv[B, BLOCK_TOKENS * heads.row]", "(scales is not None) == (data.dtype in KV_CODES)"]
    scales: Annotated[Tensor | None, "f32[B, 2, BLOCK_TOKENS]"] = None
    equalizers: Annotated[Tensor | None, "f32[heads.rope]"] = None
