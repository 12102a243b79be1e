"""The decoder, for every family and device. It only calls ops and gathers on fixed buffers, so it can be captured."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lockstep.kernels.layouts import Batch, KvCache, Norm, NormKind, Scoring
from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Gather, Partition
from lockstep.shard.model.spec import AttentionSpec, MlpSpec, ModelSpec
from lockstep.shard.model.weights import LayerWeights, ModelWeights
from lockstep.shard.model.workspace import Workspace
from lockstep.shard.weights.loader import Linear

COPY = Norm()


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
        windowed = batch if window_tables is None else replace(batch, block_tables=window_tables)
        residual, update = space.residual[:rows], self._embed(batch)
        for index, (spec, layer, cache) in enumerate(zip(self.config.layers, layers, caches, strict=True)):
            x = self._add_and_norm(update, residual, layer.attention_norm, live, first=index == 0)
            attended = self._attend(spec.attention, layer, x, windowed if spec.attention.window else batch, cache)
            if layer is not layers[-1]:
                update = self._finish_layer(spec.mlp, layer, attended, residual, space.layer_input(index)[:rows], live)

    def logits(self, token_rows: Tensor, count: Tensor) -> Tensor:
        """Float32 [rows, vocab] after the given tokens of the last `forward`. The next call overwrites them."""
        config, space, layer, rows = self.config, self.workspace, self.weights.layers[-1], len(token_rows)
        residual, attended, inputs = (picked[:rows] for _, picked in space.carried)
        for whole, picked in space.carried:
            if whole.numel():
                self.ops.take_rows(whole, token_rows, picked[:rows], count)
        update = self._finish_layer(config.layers[-1].mlp, layer, attended, residual, inputs, count)
        x = self._add_and_norm(update, residual, self.weights.norm, count)
        logits = self._project(x, self.weights.head, space.logits[:rows], count)
        if config.logit_scale != 1 or config.logit_cap:
            self.ops.rescale(logits, config.logit_scale, count, config.logit_cap)
        return logits

    def _embed(self, batch: Batch) -> Tensor:
        ops, weights, space, hidden = self.ops, self.weights, self.workspace, self.partition.hidden
        live, rows = batch.num_tokens, len(batch.token_ids)
        x = space.update[:rows]
        ops.embed(batch.token_ids, weights.embedding.weight, _own(x, hidden), live)
        if weights.positions:
            ops.embed(batch.positions, weights.positions.weight, _own(space.normed[:rows], hidden), live)
            ops.add(_own(x, hidden), _own(space.normed[:rows], hidden), live)
        self._gather(x, hidden, live)
        if weights.inputs_embedding:
            self._embed_layer_inputs(batch, x)
        return self._settle(x, weights.embedding_norm, live, self.config.embedding_scale)

    def _embed_layer_inputs(self, batch: Batch, x: Tensor) -> None:
        """Each layer's own input is a blend of a projection of the embedding and a row of a table."""
        ops, weights, space, live = self.ops, self.weights, self.workspace, batch.num_tokens
        assert self.config.layer_inputs and weights.inputs_embedding and weights.inputs_projection
        width, columns = self.config.layer_inputs.width, self.partition.columns(self.config.layer_inputs_width)
        inputs = self._project(x, weights.inputs_projection, space.layer_inputs[: len(x)], live)
        ops.norm(inputs, weights.inputs_norm, inputs, live, width)
        looked_up = space.projected(len(x), len(columns))
        ops.embed(batch.token_ids, weights.inputs_embedding.weight, looked_up, live)
        ops.rescale(looked_up, math.sqrt(width / 2), live)
        ops.add(_own(inputs, columns), looked_up, live, math.sqrt(1 / 2))
        self._gather(inputs, columns, live)

    def _attend(self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        ops, space, config, live = self.ops, self.workspace, self.config, batch.num_tokens
        heads, columns = self.partition.heads_of(spec), self.partition.query_columns(spec)
        qkv = self._project_rows(spec, layer, x, live) if spec.norms_rows else self._project_heads(spec, layer, x, live)
        q, out = qkv[:, : len(columns)], space.attended(len(x), config.num_heads * heads.dim)
        if spec.gated:
            qkv, gate = qkv[:, : -len(columns)], qkv[:, -len(columns) :]
        rotary, stores = space.rotary[spec.rope] if spec.rope else None, spec.kv_from is None
        ops.rope_and_store(qkv, rotary, heads, batch, cache, layer.qk_norm, config.norm_eps, spec.interleaved, stores)
        if config.query_growth:
            ops.take_rows(space.query_scales, batch.positions, space.row_weights[: len(x)], live)
            ops.multiply(q, space.row_weights[: len(x)], live)
        scoring = Scoring(spec.scale, spec.cap, space.slopes, layer.sinks)
        ops.attention(q, heads, batch, cache, _own(out, columns), spec.window, scoring)
        if spec.gated:
            ops.multiply(_own(out, columns), gate, live, sigmoid=True)
        self._gather(out, columns, live)
        return out

    def _project_heads(self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, live: Tensor) -> Tensor:
        """The rank's own heads, with the norms that `rope_and_store` does not apply."""
        ops, heads = self.ops, self.partition.heads_of(spec)
        qkv = self.workspace.projected(len(x), layer.qkv.weight.out_features)
        ops.matmul(x, layer.qkv.weight, qkv, live, layer.qkv.bias)
        if spec.clip:
            ops.rescale(qkv, 1.0, live, spec.clip, hard=True)
        q, k, v, _ = qkv.tensor_split([(heads.query + i * heads.kv) * heads.dim for i in range(3)], dim=1)
        value_norm = Norm(NormKind.RMS, self.config.norm_eps) if spec.value_norm and spec.kv_from is None else None
        for part, norm in ((q, layer.q_norm), (k, layer.k_norm), (v, value_norm)):
            if norm:
                ops.norm(part, norm, part, live, heads.dim)
        return qkv

    def _project_rows(self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, live: Tensor) -> Tensor:
        """A norm over all heads needs the gathered row, of which the rank then keeps its own heads."""
        ops, partition, space = self.ops, self.partition, self.workspace
        num_kv_heads, dim = self.config.kv_shape(spec)
        widths = [self.config.num_heads * dim, num_kv_heads * dim, num_kv_heads * dim]
        whole = self._project(x, layer.qkv, space.projected(len(x), sum(widths)), live)
        q, k, v = whole.split(widths, dim=1)
        self._settle(q, layer.q_norm, live)
        self._settle(k, layer.k_norm, live)
        if partition.world_size == 1:
            return whole
        parts = [_own(q, partition.query_columns(spec)), *(_own(part, partition.kv_columns(spec)) for part in (k, v))]
        widths = [part.shape[1] for part in parts]
        qkv = space.inner(len(x), sum(widths))
        for part, target in zip(parts, qkv.split(widths, dim=1), strict=True):
            ops.norm(part, COPY, target, live)
        return qkv

    def _finish_layer(
        self, mlp: MlpSpec, layer: LayerWeights, attended: Tensor, residual: Tensor, own_input: Tensor, live: Tensor
    ) -> Tensor:
        """Add attention's projection to the residual, and return what the rest of the layer adds next."""
        config, update = self.config, self.workspace.update[: len(attended)]
        self._project(attended, layer.output, update, live)
        self._settle(update, layer.attention_post_norm, live, config.residual_scale)
        if config.parallel:
            x = self._norm(residual, layer.mlp_norm, live)
            self.ops.add(residual, update, live)
        else:
            x = self._add_and_norm(update, residual, layer.mlp_norm, live)
        if layer.router:
            self._mixture(mlp, layer, x, residual, update, live)
        else:
            self._mlp(mlp, layer.gate_up, layer.down, x, update, live)
        self._settle(update, layer.mlp_post_norm, live, config.residual_scale)

        if layer.input_gate and layer.input_output:
            x = self._add_and_norm(update, residual, COPY, live)
            gate = self._project(x, layer.input_gate, self.workspace.inner(*own_input.shape), live)
            self.ops.multiply(gate, own_input, live)
            self._settle(self._project(gate, layer.input_output, update, live), layer.input_post_norm, live)
        if layer.scalar is not None:
            for term in (residual, update):
                self.ops.multiply(term, layer.scalar.expand(len(term), 1), live)
        return update

    def _mlp(self, spec: MlpSpec, gate_up: Linear, down: Linear, x: Tensor, out: Tensor, live: Tensor) -> Tensor:
        inner = self._project(x, gate_up, self.workspace.inner(len(x), spec.width), live)
        return self._project(inner, down, out, live)

    def _mixture(
        self, spec: MlpSpec, layer: LayerWeights, x: Tensor, residual: Tensor, out: Tensor, live: Tensor
    ) -> None:
        """The shared expert, if there is one, plus the routed ones."""
        ops, space, rows = self.ops, self.workspace, len(x)
        if spec.shared and layer.shared_gate_up and layer.shared_down:
            self._mlp(spec.shared, layer.shared_gate_up, layer.shared_down, x, space.shared[:rows], live)
            self._settle(space.shared[:rows], layer.shared_post_norm, live)
        if layer.shared_weight:
            ops.matmul(x, layer.shared_weight.weight, space.row_weights[:rows], live)
            ops.multiply(space.shared[:rows], space.row_weights[:rows], live, sigmoid=True)
        self._route(spec, layer, self._norm(residual, layer.router_norm, live) if layer.router_norm else x, live)
        x = self._norm(residual, layer.experts_norm, live) if layer.experts_norm else x
        self._settle(self._experts(spec, layer, x, out, live), layer.experts_post_norm, live)
        if spec.shared:
            ops.add(out, space.shared[:rows], live)

    def _route(self, spec: MlpSpec, layer: LayerWeights, x: Tensor, live: Tensor) -> None:
        ops, space, rows = self.ops, self.workspace, len(x)
        scores, chosen, shares = space.router_logits[:rows], space.expert_ids[:rows], space.shares[:rows]
        assert layer.router
        ops.matmul(x, layer.router.weight, scores, live, layer.router.bias)
        ops.route(scores, spec.normalize, chosen, shares, live, layer.ranking_bias, layer.expert_scales)
        self._settle(shares, None, live, spec.scale)

    def _experts(self, spec: MlpSpec, layer: LayerWeights, x: Tensor, out: Tensor, live: Tensor) -> Tensor:
        """Each rank holds a slice of every expert, so the ranks' loads are equal whichever experts are chosen."""
        ops, space, rows = self.ops, self.workspace, len(x)
        columns, hidden, chosen = self.partition.columns(spec.width), self.partition.hidden, space.expert_ids[:rows]
        inner = space.inner(rows, spec.per_token, spec.width)
        ops.expert_matmul(x, layer.gate_up.weight, chosen, _own(inner, columns), live, layer.gate_up.bias)
        self._gather(inner, columns, live)

        outputs = space.projected(rows, spec.per_token, len(hidden))
        ops.expert_matmul(inner, layer.down.weight, chosen, outputs, live, layer.down.bias)
        ops.combine_experts(outputs, space.shares[:rows], _own(out, hidden), live)
        self._gather(out, hidden, live)
        return out

    def _add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm, live: Tensor, first: bool = False) -> Tensor:
        out = self.workspace.normed[: len(x)]
        self.ops.add_norm(x, residual, norm, out, live, first)
        return out

    def _norm(self, x: Tensor, norm: Norm, live: Tensor) -> Tensor:
        out = self.workspace.normed[: len(x)]
        self.ops.norm(x, norm, out, live)
        return out

    def _settle(self, x: Tensor, norm: Norm | None, live: Tensor, scale: float = 1.0) -> Tensor:
        """In place, the norm and the multiplier that some families put after a block."""
        if norm:
            self.ops.norm(x, norm, x, live)
        if scale != 1:
            self.ops.rescale(x, scale, live)
        return x

    def _project(self, x: Tensor, linear: Linear, out: Tensor, live: Tensor) -> Tensor:
        """Compute this rank's columns of the product, and gather the others'."""
        columns = self.partition.columns(out.shape[1])
        self.ops.matmul(x, linear.weight, _own(out, columns), live, linear.bias)
        self._gather(out, columns, live)
        return out

    def _gather(self, buffer: Tensor, columns: range, live: Tensor) -> None:
        if self._all_gather:
            self._all_gather(buffer, columns.start, columns.stop, live)


def _own(buffer: Tensor, columns: range) -> Tensor:
    return buffer[..., columns.start : columns.stop]
