"""Every weight of the model, described once. Loading, memory and sharding all follow from these descriptions."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.model import ModelSpec, VisionSpec
from vllm_ironwood.specs.quantization import DRAFT, HEAD
from vllm_ironwood.specs.shards import Units, mlp_blocks, padded_vocab
from vllm_ironwood.specs.weight import INPUTS, OUTPUTS, Interleaved, MatrixSpec, ShardSpec, TableSpec, WeightSpec

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"
EMBEDDING = "vocabulary.embedding"
HEAD_SCALES = "vocabulary.head_scales"


@functools.lru_cache(maxsize=64)
def weights_of(model: ModelSpec, layout: Layout, *, with_draft: bool, with_kv_scales: bool) -> tuple[WeightSpec, ...]:
    text = _Group("", tuple(f"model.layers.{layer}." for layer in range(model.layers)), layout)
    weights = [
        *_vocabulary(model, layout),
        *_layers(model, text, with_kv_scales=with_kv_scales),
        WeightSpec("final_norm", ("model.",), ("norm.weight",), (model.hidden,), "float32", stacked=False),
    ]
    if with_draft:
        weights += _draft(model, layout, with_kv_scales=with_kv_scales)
    if model.vision:
        weights += _vision(model.vision, layout, text_hidden=model.hidden)
    return tuple(weights)


@dataclass(frozen=True)
class _Group:
    """The fields of one weights class, and the module that holds them in each layer of a checkpoint."""

    path: str
    layers: tuple[str, ...]
    layout: Layout

    def within(self, field: str, module: str) -> "_Group":
        return replace(self, path=f"{self.path}{field}.", layers=tuple(f"{layer}{module}." for layer in self.layers))

    def vector(self, field: str, name: str, size: int, *, dtype: str | None = "float32") -> WeightSpec:
        return WeightSpec(self.path + field, self.layers, (name,), (size,), dtype)

    def matrix(self, field: str, names: list[str], shape: tuple[int, ...], **options: Any) -> MatrixSpec:
        return MatrixSpec(self.path + field, self.layers, tuple(names), shape, **options)

    def projection(self, field: str, module: str, shape: tuple[int, int], **options: Any) -> MatrixSpec:
        return self.matrix(field, [f"{module}.weight"], shape, has_kernel=True, **options)

    def by_output(self, *runs: Units) -> ShardSpec | None:
        return ShardSpec(OUTPUTS, runs, self.layout.tp) if self.layout.tp > 1 else None

    def by_input(self, *runs: Units) -> ShardSpec | None:
        return ShardSpec(INPUTS, runs, self.layout.tp) if self.layout.tp > 1 else None


def _vocabulary(model: ModelSpec, layout: Layout) -> list[WeightSpec]:
    table = functools.partial(TableSpec, layers=("",), rows=padded_vocab(model, layout) // layout.devices)
    shape = model.vocab, model.hidden
    weights: list[WeightSpec] = [table(EMBEDDING, names=(EMBEDDING_NAME,), shape=shape)]
    if not model.tied_embeddings:
        weights.append(table(HEAD, names=(HEAD_NAME,), shape=shape))
    if model.quantization.scales_head:  # these come with the head
        weights.append(table(HEAD_SCALES, names=(), shape=(model.vocab,), dtype="float32"))
    return weights


def _layers(model: ModelSpec, every: _Group, *, with_kv_scales: bool) -> list[WeightSpec]:
    def those(has_attention: bool) -> _Group:
        layers = (name for layer, name in enumerate(every.layers) if model.has_attention(layer) == has_attention)
        return replace(every, layers=tuple(layers))

    feed_forward = every.within("feed_forward", "mlp")
    return [
        every.vector("mixer_norm", "input_layernorm.weight", model.hidden),
        every.vector("feed_forward_norm", "post_attention_layernorm.weight", model.hidden),
        *_attention(model, those(True).within("attention", "self_attn"), with_kv_scales=with_kv_scales),
        *(_delta_net(model, those(False).within("delta_net", "linear_attn")) if model.delta_net_layers else ()),
        *(_moe(model, feed_forward) if model.experts else _mlp(model, feed_forward)),
    ]


def _attention(model: ModelSpec, group: _Group, *, with_kv_scales: bool) -> list[WeightSpec]:
    spec = model.attention
    queries = Units(spec.heads, spec.head_dim)
    kv = Units(spec.kv_heads, spec.head_dim)

    def half_of_q_proj(field: str, half: int) -> MatrixSpec:
        """Each head's query is followed by its gate."""
        rows = Interleaved(spec.heads, (spec.head_dim, spec.head_dim), (half,))
        shape = 2 * queries.size, model.hidden
        return group.projection(field, "q_proj", shape, interleaved=rows, shard=group.by_output(queries))

    def cache_scale(field: str, name: str) -> MatrixSpec:
        shard = group.by_output(Units(spec.kv_heads, 1))
        return group.matrix(field, [name], (spec.kv_heads,), dtype="float32", default=1.0, shard=shard)

    return [
        half_of_q_proj("query", 0),
        half_of_q_proj("gate", 1),
        group.projection("key", "k_proj", (kv.size, model.hidden), shard=group.by_output(kv)),
        group.projection("value", "v_proj", (kv.size, model.hidden), shard=group.by_output(kv)),
        group.projection("out", "o_proj", (model.hidden, queries.size), shard=group.by_input(queries)),
        group.vector("query_norm", "q_norm.weight", spec.head_dim),
        group.vector("key_norm", "k_norm.weight", spec.head_dim),
        *([cache_scale("key_scale", "k_scale"), cache_scale("value_scale", "v_scale")] if with_kv_scales else ()),
    ]


def _delta_net(model: ModelSpec, group: _Group) -> list[WeightSpec]:
    spec = model.delta_net
    hidden = model.hidden
    keys = Units(spec.key_heads, spec.key_dim)
    values = Units(spec.value_heads, spec.value_dim)
    gates = Units(spec.value_heads, 1)
    by_qkv = group.by_output(keys, keys, values)
    by_value = group.by_output(values)
    by_gates = group.by_output(gates, gates)
    if model.fused_projections:
        # Each key head has its query, its key, and its value heads' values and gates; likewise their betas and steps.
        served = spec.value_heads // spec.key_heads
        widths = spec.key_dim, spec.key_dim, served * spec.value_dim, served * spec.value_dim
        shape = spec.conv_channels + values.size, hidden
        qkv = Interleaved(spec.key_heads, widths, (0, 1, 2))
        z = Interleaved(spec.key_heads, widths, (3,))
        both = Interleaved(spec.key_heads, (served, served), (0, 1))
        projections = [
            group.projection("qkv", "in_proj_qkvz", shape, interleaved=qkv, shard=by_qkv),
            group.projection("gate", "in_proj_qkvz", shape, interleaved=z, shard=by_value),
            group.matrix(
                "beta_and_time_step", ["in_proj_ba.weight"], (2 * gates.size, hidden), interleaved=both, shard=by_gates
            ),
        ]
    else:
        names = ["in_proj_b.weight", "in_proj_a.weight"]
        projections = [
            group.projection("qkv", "in_proj_qkv", (spec.conv_channels, hidden), shard=by_qkv),
            group.projection("gate", "in_proj_z", (values.size, hidden), shard=by_value),
            group.matrix("beta_and_time_step", names, (gates.size, hidden), shard=by_gates),
        ]
    return [
        *projections,
        group.projection("out", "out_proj", (hidden, values.size), shard=group.by_input(values)),
        group.matrix("conv", ["conv1d.weight"], (spec.conv_channels, 1, spec.conv_taps), dtype="float32", shard=by_qkv),
        group.matrix("time_step_bias", ["dt_bias"], (gates.size,), dtype="float32", shard=group.by_output(gates)),
        group.matrix("log_decay_rate", ["A_log"], (gates.size,), dtype="float32", shard=group.by_output(gates)),
        group.vector("out_norm", "norm.weight", spec.value_dim),
    ]


def _mlp(model: ModelSpec, group: _Group) -> list[WeightSpec]:
    blocks = mlp_blocks(model, group.layout.tp)
    by_output = group.by_output(blocks) if group.layout.splits_mlp(model) else None
    by_input = group.by_input(blocks) if by_output else None
    return [
        group.projection("gate", "gate_proj", (model.mlp_width, model.hidden), shard=by_output),
        group.projection("up", "up_proj", (model.mlp_width, model.hidden), shard=by_output),
        group.projection("down", "down_proj", (model.hidden, model.mlp_width), shard=by_input),
    ]


def _moe(model: ModelSpec, group: _Group) -> list[WeightSpec]:
    assert model.experts
    count = model.experts.count
    experts = group.within("experts", "experts")

    def routed(field: str, shape: tuple[int, int]) -> MatrixSpec:
        names = [f"{expert}.{field}_proj.weight" for expert in range(count)]
        return experts.matrix(field, names, shape, local_experts=count // group.layout.devices, has_kernel=True)

    return [
        group.matrix("router", ["gate.weight"], (count, model.hidden)),
        routed("gate", (model.experts.width, model.hidden)),
        routed("up", (model.experts.width, model.hidden)),
        routed("down", (model.hidden, model.experts.width)),
        *_mlp(model, group.within("shared", "shared_expert")),
        group.vector("shared_gate", "shared_expert_gate.weight", model.hidden, dtype=None),
    ]


def _draft(model: ModelSpec, layout: Layout, *, with_kv_scales: bool) -> list[WeightSpec]:
    head = _Group(DRAFT, ("mtp.",), layout)
    weights = [
        head.vector("embedding_norm", "pre_fc_norm_embedding.weight", model.hidden),
        head.vector("hidden_norm", "pre_fc_norm_hidden.weight", model.hidden),
        head.matrix("merge", ["fc.weight"], (model.hidden, 2 * model.hidden)),
        *_layers(model.draft_layer, replace(head, layers=("mtp.layers.0.",)), with_kv_scales=with_kv_scales),
        head.vector("final_norm", "norm.weight", model.hidden),
    ]
    # Its own norms are single. Those within its attention and its experts are stacks of one layer.
    return [replace(weight, stacked=weight.path.count(".") > 1) for weight in weights]


def _vision(spec: VisionSpec, layout: Layout, *, text_hidden: int) -> list[WeightSpec]:
    hidden = spec.hidden
    merged = spec.token_patches * hidden
    tower = _Group("vision.", ("visual.",), layout)
    blocks = replace(tower, layers=tuple(f"visual.blocks.{layer}." for layer in range(spec.layers)))

    def linear(group: _Group, shape: tuple[int, ...]) -> list[WeightSpec]:
        return [group.matrix("weight", ["weight"], shape), group.vector("bias", "bias", shape[0])]

    def norm(group: _Group) -> list[WeightSpec]:
        return [group.vector(name, name, hidden) for name in ("weight", "bias")]

    return [
        *linear(tower.within("patch", "patch_embed.proj"), (hidden, *spec.patch_shape)),
        WeightSpec(
            "vision.positions", tower.layers, ("pos_embed.weight",), (spec.table_side**2, hidden), stacked=False
        ),
        *norm(blocks.within("attention_norm", "norm1")),
        *linear(blocks.within("qkv", "attn.qkv"), (3 * hidden, hidden)),
        *linear(blocks.within("out", "attn.proj"), (hidden, hidden)),
        *norm(blocks.within("mlp_norm", "norm2")),
        *linear(blocks.within("up", "mlp.linear_fc1"), (spec.mlp_width, hidden)),
        *linear(blocks.within("down", "mlp.linear_fc2"), (hidden, spec.mlp_width)),
        *norm(tower.within("merge_norm", "merger.norm")),
        *linear(tower.within("merge_up", "merger.linear_fc1"), (merged, merged)),
        *linear(tower.within("merge_down", "merger.linear_fc2"), (text_hidden, merged)),
    ]
