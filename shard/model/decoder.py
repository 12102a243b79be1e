"""The decoder, for every family and device. It only calls ops and gathers on fixed buffers, so it can be captured."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lockstep.kernels.layouts import Batch, KvCache
from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Gather, Partition
from lockstep.shard.model.spec import AttentionSpec, MlpSpec, ModelSpec
from lockstep.shard.model.weights import LayerWeights, ModelWeights
from lockstep.shard.model.workspace import Workspace
from lockstep.shard.weights.loader import Linear


class Decoder:
    def __init__(
        self,
        config: ModelSpec,
        partition: Partition,
        weights: ModelWeights,
        workspace: Workspace,
        ops: Ops,
        gather: Gather | None = None,
    ) -> None:
        self.config = config
        self.partition = partition
        self.weights = weights
        self.workspace = workspace
        self.ops = ops
        self._all_gather = gather if partition.world_size > 1 else None

    def forward(self, batch: Batch, caches: Sequence[KvCache], window_tables: Tensor | None = None) -> None:
        """Write the batch's keys and values, and stop after the last layer's attention: only logits need the rest."""
        space, layers, live, rows = self.workspace, self.weights.layers, batch.num_tokens, len(batch.token_ids)
        residual, attended, update = space.residual[:rows], space.attended[:rows], space.update[:rows]
        windowed = batch if window_tables is None else replace(batch, block_tables=window_tables)

        self.ops.embed(batch.token_ids, self.weights.embedding.weight, _own(update, self.partition.hidden), live)
        self._gather(update, self.partition.hidden, live)
        for spec, layer, cache in zip(self.config.layers, layers, caches, strict=True):
            x = self._add_and_norm(update, residual, layer.attention_norm, live, first=layer is layers[0])
            self._attend(spec.attention, layer, x, windowed if spec.attention.window else batch, cache, attended)
            if layer is not layers[-1]:
                update = self._finish_layer(spec.mlp, layer, attended, residual, live)

    def logits(self, token_rows: Tensor, count: Tensor) -> Tensor:
        """Float32 [rows, vocab] after the given tokens of the last `forward`. The next call overwrites them."""
        space, rows = self.workspace, len(token_rows)
        residual, attended = space.picked_residual[:rows], space.picked_attended[:rows]
        self.ops.take_rows(space.residual, token_rows, residual, count)
        self.ops.take_rows(space.attended, token_rows, attended, count)
        update = self._finish_layer(self.config.layers[-1].mlp, self.weights.layers[-1], attended, residual, count)
        x = self._add_and_norm(update, residual, self.weights.norm, count)
        return self._project(x, self.weights.head, space.logits[:rows], self.partition.vocab, count)

    def _attend(
        self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, batch: Batch, cache: KvCache, out: Tensor
    ) -> None:
        ops, heads, columns = self.ops, self.partition.heads, self.partition.query
        qkv = self.workspace.projected(len(x), layer.qkv.weight.out_features)
        ops.matmul(x, layer.qkv.weight, qkv, batch.num_tokens, layer.qkv.bias)
        rotary = self.workspace.rotary[spec.rope]
        ops.rope_and_store(qkv, rotary, heads, batch, cache, layer.qk_norm, self.config.norm_eps)
        ops.attention(qkv[:, : len(columns)], heads, batch, cache, _own(out, columns), spec.window)
        self._gather(out, columns, batch.num_tokens)

    def _finish_layer(
        self, mlp: MlpSpec, layer: LayerWeights, attended: Tensor, residual: Tensor, live: Tensor
    ) -> Tensor:
        """Add attention's projection to the residual, and return what the MLP adds next."""
        update = self.workspace.update[: len(attended)]
        self._project(attended, layer.output, update, self.partition.hidden, live)
        x = self._add_and_norm(update, residual, layer.mlp_norm, live)
        if layer.router:
            return self._experts(mlp, layer, layer.router, x, update, live)
        return self._mlp(mlp, layer, x, update, live)

    def _mlp(self, spec: MlpSpec, layer: LayerWeights, x: Tensor, out: Tensor, live: Tensor) -> Tensor:
        columns, inner = self.partition.columns(spec.width), self.workspace.inner(len(x), spec.width)
        self.ops.matmul(x, layer.gate_up.weight, _own(inner, columns), live, layer.gate_up.bias)
        self._gather(inner, columns, live)
        return self._project(inner, layer.down, out, self.partition.hidden, live)

    def _experts(
        self, spec: MlpSpec, layer: LayerWeights, router: Linear, x: Tensor, out: Tensor, live: Tensor
    ) -> Tensor:
        """Each rank holds a slice of every expert, so the ranks' loads are equal whichever experts are chosen."""
        ops, space, rows = self.ops, self.workspace, len(x)
        scores, chosen, shares = space.router_logits[:rows], space.expert_ids[:rows], space.shares[:rows]
        ops.matmul(x, router.weight, scores, live)
        ops.route(scores, spec.normalize, chosen, shares, live)

        columns, hidden = self.partition.columns(spec.width), self.partition.hidden
        inner = space.inner(rows, spec.per_token, spec.width)
        ops.expert_matmul(x, layer.gate_up.weight, chosen, _own(inner, columns), live)
        self._gather(inner, columns, live)

        outputs = space.projected(rows, spec.per_token, len(hidden))
        ops.expert_matmul(inner, layer.down.weight, chosen, outputs, live)
        ops.combine_experts(outputs, shares, _own(out, hidden), live)
        self._gather(out, hidden, live)
        return out

    def _add_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor, live: Tensor, first: bool = False) -> Tensor:
        out = self.workspace.normed[: len(x)]
        self.ops.add_rms_norm(x, residual, weight, self.config.norm_eps, out, live, first)
        return out

    def _project(self, x: Tensor, linear: Linear, out: Tensor, columns: range, live: Tensor) -> Tensor:
        """Compute this rank's columns of the product, and gather the others'."""
        self.ops.matmul(x, linear.weight, _own(out, columns), live, linear.bias)
        self._gather(out, columns, live)
        return out

    def _gather(self, buffer: Tensor, columns: range, live: Tensor) -> None:
        if self._all_gather:
            self._all_gather(buffer, columns.start, columns.stop, live)


def _own(buffer: Tensor, columns: range) -> Tensor:
    return buffer[..., columns.start : columns.stop]
