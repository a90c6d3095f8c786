"""Where each of our weights is in a published checkpoint."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from vllm_ironwood.checkpoint.files import StoredTensor
from vllm_ironwood.checkpoint.parts import Part, stored_matrix
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.quantization import DELTA_NET_GATES, EXPERTS, HEAD
from vllm_ironwood.specs.vision import VisionSpec

UNUSED_PREFIXES = ("model.visual.", "mtp.")  # the vision tower and the draft head, where they are not served
# Scales for activations, keys and values, which are never rounded with a scale from calibration.
UNUSED_SUFFIXES = tuple(f".{name}_scale" for name in ("input", "input_global", "output", "q", "k", "v", "prob"))

# For each field of `QwenWeights`, by its path, and for each layer in its stack: the parts that, end to end, make it up.
Sources = dict[str, list[list[Part]]]


@dataclass(frozen=True)
class _Layer:
    model: ModelSpec
    index: int

    def matrix(self, prefix: str, module: str, shape: tuple[int, ...]) -> Part:
        name, quantization = f"{prefix}{module.rpartition('.')[2]}.weight", self.model.quantization
        return stored_matrix(name, shape, format=quantization.stored(module, self.index), method=quantization.method)


def find_sources(model: ModelSpec, stored_names: Collection[str], *, with_draft: bool = False) -> Sources:
    """`stored_names` tells which of the published spellings the checkpoint uses."""
    root = "model." if "model.embed_tokens.weight" in stored_names else "model.language_model."
    table = (model.vocab, model.hidden)
    sources = {
        "vocabulary.embedding": [[Part(root + "embed_tokens.weight", table)]],
        "final_norm": [[Part(root + "norm.weight", (model.hidden,))]],
    }
    if not model.tied_embeddings:
        head = _Layer(model, 0).matrix("", HEAD, table)
        sources["vocabulary.head"] = [[replace(head, scales=None)]]
        sources |= {"vocabulary.head_scales": [[head.scales]]} if head.scales else {}
    for layer in range(model.layers):
        for path, parts in _layer(_Layer(model, layer), f"{root}layers.{layer}.", stored_names).items():
            sources.setdefault(path, []).append(parts)
    if with_draft:
        sources |= {path: [parts] for path, parts in _under("draft", _draft(model, stored_names)).items()}
    if model.vision:
        sources |= {f"vision.{path}": layers for path, layers in _vision(model.vision, model.hidden).items()}
    return sources


def stored_formats(model: ModelSpec, *, with_draft: bool) -> dict[str, list[Format]]:
    """Those that each field's layers come in."""
    one_expert = replace(model, experts=model.experts and replace(model.experts, count=1))
    sources = find_sources(one_expert, ["mtp."], with_draft=with_draft)
    return {path: sorted({parts[0].format for parts in layers}) for path, layers in sources.items()}


def expected_tensors(sources: Sources) -> dict[str, Part]:
    parts = (part for layers in sources.values() for parts in layers for part in parts)
    return {tensor.name: tensor for part in parts for tensor in part.tensors}


def check_tensors(sources: Sources, stored: Mapping[str, StoredTensor]) -> None:
    """Raise ValueError unless the checkpoint holds just the tensors that its config describes."""
    remedy = "check that config.json and the shards are of one model, or download it again"
    expected = expected_tensors(sources)
    if missing := [name for name in expected if name not in stored]:
        if all(".visual." in name for name in missing):
            remedy += ", or pass --language-model-only"
        raise ValueError(f"The checkpoint lacks {_some(missing)}; {remedy}.")
    for name, part in expected.items():
        tensor = stored[name]
        if not part.fits(tensor.shape):
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(part.shape)}; {remedy}.")
        if tensor.dtype not in part.dtypes:
            wanted = " or ".join(part.dtypes)
            raise ValueError(f"{name} is stored as {tensor.dtype}, not {wanted}; {remedy}.")
    # Some checkpoints with tied embeddings store the head as well.
    known = (*UNUSED_PREFIXES, "lm_head.weight")
    unexpected = (name for name in stored if name not in expected)
    if extra := [name for name in unexpected if not name.startswith(known) and not name.endswith(UNUSED_SUFFIXES)]:
        raise ValueError(f"The model has no place for {_some(extra)}; {remedy}.")


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _under(field: str, fields: dict[str, list[Part]]) -> dict[str, list[Part]]:
    return {f"{field}.{name}": parts for name, parts in fields.items()}


def _runs(whole: Part, indices: Iterable[int], *, of: int) -> list[Part]:
    return [whole.run(index, of=of) for index in indices]


def _layer(layer: _Layer, prefix: str, stored_names: Collection[str]) -> dict[str, list[Part]]:
    model = layer.model
    fields = {
        "mixer_norm": [Part(prefix + "input_layernorm.weight", (model.hidden,))],
        "feed_forward_norm": [Part(prefix + "post_attention_layernorm.weight", (model.hidden,))],
    }
    if model.has_attention(layer.index):
        fields |= _under("attention", _attention(layer, prefix + "self_attn."))
    else:
        fields |= _under("delta_net", _delta_net(layer, prefix + "linear_attn."))
    if model.experts:
        fused = prefix + "mlp.experts.gate_up_proj" in stored_names
        return fields | _under("feed_forward", _moe(layer, prefix + "mlp.", fused=fused))
    return fields | _under("feed_forward", _mlp(layer, [prefix + "mlp."], model.mlp_width))


def _draft(model: ModelSpec, stored_names: Collection[str]) -> dict[str, list[Part]]:
    if not any(name.startswith("mtp.") for name in stored_names):
        raise ValueError("The checkpoint has no mtp.* tensors to draft with; remove --speculative-config.")
    return _layer(_Layer(model.draft_layer, 0), "mtp.layers.0.", stored_names) | {
        "embedding_norm": [Part("mtp.pre_fc_norm_embedding.weight", (model.hidden,))],
        "hidden_norm": [Part("mtp.pre_fc_norm_hidden.weight", (model.hidden,))],
        "merge": [Part("mtp.fc.weight", (model.hidden, 2 * model.hidden))],
        "final_norm": [Part("mtp.norm.weight", (model.hidden,))],
    }


def _vision(spec: VisionSpec, text_hidden: int) -> Sources:
    hidden, merged, root = spec.hidden, spec.token_patches * spec.hidden, "model.visual."
    modules = {
        "patch": ("patch_embed.proj", (hidden, *spec.patch_shape)),
        "attention_norm": ("blocks.{}.norm1", (hidden,)),
        "qkv": ("blocks.{}.attn.qkv", (3 * hidden, hidden)),
        "out": ("blocks.{}.attn.proj", (hidden, hidden)),
        "mlp_norm": ("blocks.{}.norm2", (hidden,)),
        "up": ("blocks.{}.mlp.linear_fc1", (spec.mlp_width, hidden)),
        "down": ("blocks.{}.mlp.linear_fc2", (hidden, spec.mlp_width)),
        "merge_norm": ("merger.norm", (hidden,)),
        "merge_up": ("merger.linear_fc1", (merged, merged)),
        "merge_down": ("merger.linear_fc2", (text_hidden, merged)),
    }
    sources = {"positions": [[Part(root + "pos_embed.weight", (spec.table_side**2, hidden))]]}
    for field, (name, shape) in modules.items():
        names = [root + name.format(layer) for layer in range(spec.layers if "{}" in name else 1)]
        sources[f"{field}.weight"] = [[Part(f"{name}.weight", shape)] for name in names]
        sources[f"{field}.bias"] = [[Part(f"{name}.bias", shape[:1])] for name in names]
    return sources


def _attention(layer: _Layer, prefix: str) -> dict[str, list[Part]]:
    spec, hidden = layer.model.attention, layer.model.hidden
    query_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    # Each head's query is followed by its gate.
    query_and_gate, halves = layer.matrix(prefix, "q_proj", (2 * query_width, hidden)), 2 * spec.heads
    return {
        "query": _runs(query_and_gate, range(0, halves, 2), of=halves),
        "gate": _runs(query_and_gate, range(1, halves, 2), of=halves),
        "key": [layer.matrix(prefix, "k_proj", (kv_width, hidden))],
        "value": [layer.matrix(prefix, "v_proj", (kv_width, hidden))],
        "out": [layer.matrix(prefix, "o_proj", (hidden, query_width))],
        "query_norm": [Part(prefix + "q_norm.weight", (spec.head_dim,))],
        "key_norm": [Part(prefix + "k_norm.weight", (spec.head_dim,))],
    }


def _delta_net(layer: _Layer, prefix: str) -> dict[str, list[Part]]:
    spec, hidden = layer.model.delta_net, layer.model.hidden
    return {
        "qkv": [layer.matrix(prefix, "in_proj_qkv", (spec.qkv_width, hidden))],
        "gate": [layer.matrix(prefix, "in_proj_z", (spec.value_width, hidden))],
        "out": [layer.matrix(prefix, "out_proj", (hidden, spec.value_width))],
        "conv": [Part(prefix + "conv1d.weight", (spec.qkv_width, 1, spec.conv_taps))],
        "beta_and_time_step": [layer.matrix(prefix, name, (spec.value_heads, hidden)) for name in DELTA_NET_GATES],
        "time_step_bias": [Part(prefix + "dt_bias", (spec.value_heads,))],
        "log_decay_rate": [Part(prefix + "A_log", (spec.value_heads,))],
        "out_norm": [Part(prefix + "norm.weight", (spec.value_dim,))],
    }


def _mlp(layer: _Layer, prefixes: list[str], width: int, *, within: str = "") -> dict[str, list[Part]]:
    hidden = layer.model.hidden
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {
        name: [layer.matrix(prefix, f"{within}{name}_proj", shape) for prefix in prefixes]
        for name, shape in shapes.items()
    }


def _moe(layer: _Layer, prefix: str, *, fused: bool) -> dict[str, list[Part]]:
    model = layer.model
    assert model.experts
    count, width, hidden = model.experts.count, model.experts.width, model.hidden
    format = model.quantization.stored(EXPERTS[0], layer.index)
    if fused and format in (Format.PLAIN, Format.FP8_BLOCKS):
        matrix = partial(stored_matrix, format=format, method=model.quantization.method)
        gate_and_up = matrix(prefix + "experts.gate_up_proj", (count, 2 * width, hidden))
        experts = {
            "gate": _runs(gate_and_up, range(0, 2 * count, 2), of=2 * count),
            "up": _runs(gate_and_up, range(1, 2 * count, 2), of=2 * count),
            "down": [matrix(prefix + "experts.down_proj", (count, hidden, width))],
        }
    else:
        experts = _mlp(layer, [f"{prefix}experts.{expert}." for expert in range(count)], width, within="experts.")
    return {
        "router": [Part(prefix + "gate.weight", (count, hidden))],
        "shared_gate": [Part(prefix + "shared_expert_gate.weight", (1, hidden))],
        **_under("shared", _mlp(layer, [prefix + "shared_expert."], model.mlp_width)),
        **_under("experts", experts),
    }
