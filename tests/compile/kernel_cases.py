"""Every Pallas kernel in every format, at the 397B's shapes on one device. A kernel's hash depends on these shapes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tests.compile.hashes import kernel_hash
from tests.slices import describe_slice
from vllm_ironwood.compilation.lowering import lower_for
from vllm_ironwood.kernels.all_reduce.pallas import all_reduce
from vllm_ironwood.kernels.all_to_all.pallas import all_to_all
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.pallas import paged_attention
from vllm_ironwood.kernels.experts.pallas import routed_experts
from vllm_ironwood.kernels.experts.tokens import pack_tokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.fp4 import matrix_of
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.pallas import gated_delta
from vllm_ironwood.kernels.projection.pallas import project
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.reduce_scatter.pallas import reduce_scatter
from vllm_ironwood.kernels.row_sum.pallas import row_sum
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.kernels.vision_attention.pallas import vision_attention
from vllm_ironwood.parallel.mesh import ALL_AXES, make_mesh
from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.chip import ONE_HOST
from vllm_ironwood.specs.codecs import CODECS
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG
from vllm_ironwood.specs.formats import Form, Format
from vllm_ironwood.specs.paged_layout import PagedLayout
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout

MODEL = read_model(FLAGSHIP_CONFIG)
BF16 = "bfloat16"
F32 = "float32"
HIDDEN = 4096
EXPERT_WIDTH = 1024
TOP_K = 10
MAX_NUM_SEQS = 64
INDEX = ArraySpec((), "int32")
BY_SEQUENCE = ArraySpec((MAX_NUM_SEQS,), "int32")


@dataclass(frozen=True)
class KernelCase:
    kernel: Callable
    arguments: tuple  # pytrees of shapes, like the keywords
    keywords: dict
    devices: int = 1
    topology: str = ONE_HOST

    def mesh(self, devices):
        return make_mesh(devices, dp=self.devices, tp=1)

    def hash(self):
        return kernel_hash(self.lower(self.mesh(describe_slice(self.topology)).abstract_mesh))

    def lower(self, mesh):
        def call(keywords, *arguments):
            return self.kernel(*arguments, **keywords, target=Target())

        whole = NamedSharding(mesh, PartitionSpec())
        mapped = jax.shard_map(call, mesh=mesh, in_specs=whole.spec, out_specs=whole.spec, check_vma=False)
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), (self.keywords, *self.arguments)
        )
        has_cache = isinstance(self.arguments[0], PagedCache | RecurrentCache)
        return lower_for(mesh, jax.jit(mapped, donate_argnums=(1,) if has_cache else ()), *shapes)


def ragged_batch(decode_tokens):
    return RaggedBatch(ArraySpec((MAX_NUM_SEQS + 1,), "int32"), BY_SEQUENCE, BY_SEQUENCE, INDEX, INDEX, decode_tokens)


def stack_of(form, inputs, outputs, *, leading):
    arrays = form.arrays(inputs, outputs)
    return matrix_of({name: jax.ShapeDtypeStruct((*leading, *a.shape), a.dtype) for name, a in arrays.items()}, form)


def gated_delta_case(dtype, state_dtype, *, tokens=1024, decode_tokens=1):
    layout = RecurrentLayout.of(MODEL, state_dtype=state_dtype, conv_dtype=dtype)
    cache = RecurrentCache(**layout.state_slot_arrays(MAX_NUM_SEQS + 1), **layout.request_arrays(MAX_NUM_SEQS))
    gates = ArraySpec((tokens, layout.value_heads), F32)
    keywords = {
        "conv_weight": ArraySpec((layout.conv_taps, layout.conv_channels), F32),
        "log_decay": gates,
        "beta": gates,
        "layer": INDEX,
        "batch": ragged_batch(decode_tokens),
        "slots": StateSlots(*[BY_SEQUENCE] * 4),
    }
    return KernelCase(gated_delta, (cache, ArraySpec((tokens, layout.conv_channels), dtype)), keywords)


def attention_case(page_dtype, *, dtype=BF16, tokens=1024, decode_tokens=1):
    layout = PagedLayout.of(MODEL, dtype=page_dtype)
    cache = PagedCache(**layout.arrays(2400), codec=layout.codec)
    keys = ArraySpec((tokens, 2 * 256), dtype)
    keywords = {
        "k": keys,
        "v": keys,
        "page_table": ArraySpec((MAX_NUM_SEQS, 4096), "int32"),
        "layer": INDEX,
        "batch": ragged_batch(decode_tokens),
    }
    return KernelCase(paged_attention, (cache, ArraySpec((tokens, 32 * 256), dtype)), keywords)


def experts_case(format, *, dtype=BF16, takes_fp8=False, tokens=512):
    form = Form(format, dtype, takes_fp8)
    up = stack_of(form, HIDDEN, EXPERT_WIDTH, leading=(6, 64))
    down = stack_of(form, EXPERT_WIDTH, HIDDEN, leading=(6, 64))
    message = jax.eval_shape(
        partial(pack_tokens, as_fp8=takes_fp8),
        jax.ShapeDtypeStruct((tokens // 8, HIDDEN), dtype),
        expert_ids=jax.ShapeDtypeStruct((tokens // 8, TOP_K), "int32"),
        routing_weights=jax.ShapeDtypeStruct((tokens // 8, TOP_K), F32),
    )
    gathered = replace(message, words=ArraySpec((8 * len(message.words), *message.words.shape[1:]), "uint32"))
    return KernelCase(routed_experts, (ExpertWeights(up, up, down), gathered), {"first_expert": INDEX, "layer": INDEX})


def projection_case(format, *, dtype=BF16, tokens=64, inputs=HIDDEN, outputs=12288):
    matrix = stack_of(Form(format, dtype), inputs, outputs, leading=(45,))
    return KernelCase(project, (matrix, ArraySpec((tokens, inputs), dtype)), {"layer": INDEX})


def vision_case(dtype, *, patches):
    queries = ArraySpec((patches // 8, 16, 72), dtype)
    keys = ArraySpec((patches, 16, 72), dtype)
    edges = ArraySpec((patches // 8,), "int32")
    return KernelCase(vision_attention, (queries,), {"k": keys, "v": keys, "starts": edges, "ends": edges})


def sum_case(kernel, dtype, *shape, devices=8):
    return KernelCase(partial(kernel, axes=ALL_AXES), (ArraySpec(shape, dtype),), {}, devices)


KERNEL_CASES = {
    "gated_delta/float32_states": gated_delta_case(BF16, F32),
    "gated_delta/bfloat16_states": gated_delta_case(BF16, BF16, tokens=64),
    "gated_delta/float32_tokens": gated_delta_case(F32, BF16),
    "gated_delta/drafts": gated_delta_case(BF16, F32, tokens=128, decode_tokens=4),
    "attention/bfloat16": attention_case(BF16, tokens=16),
    "attention/float32": attention_case(F32, dtype=F32, tokens=16),
    "attention/fp8": attention_case("float8_e4m3fn"),
    "attention/fp8_drafts": attention_case("float8_e4m3fn", tokens=128, decode_tokens=4),
    **{f"attention/{name}": attention_case(name, tokens=16) for name in CODECS},
    "attention/turboquant_4bit_nc": attention_case("turboquant_4bit_nc"),
    "experts/bfloat16": experts_case(Format.PLAIN),
    "experts/bfloat16_sparse_cores": experts_case(Format.PLAIN, tokens=8192),
    "experts/float32": experts_case(Format.PLAIN, dtype=F32),
    "experts/fp8_checkpoint": experts_case(Format.FP8_BLOCKS),
    "experts/fp8_fast": experts_case(Format.FP8_BLOCKS, takes_fp8=True, tokens=8192),
    "experts/nvfp4_checkpoint": experts_case(Format.NVFP4),
    "experts/nvfp4_fast": experts_case(Format.NVFP4, takes_fp8=True),
    "experts/mxfp4_checkpoint": experts_case(Format.MXFP4),
    "experts/mxfp4_fast": experts_case(Format.MXFP4, takes_fp8=True),
    "projection/fp8": projection_case(Format.FP8_BLOCKS, tokens=1024),
    "projection/fp8_float32_tokens": projection_case(Format.FP8_BLOCKS, dtype=F32, tokens=16),
    "projection/nvfp4": projection_case(Format.NVFP4),
    "projection/mxfp4": projection_case(Format.MXFP4, inputs=128, outputs=HIDDEN),
    "row_sum/bfloat16": KernelCase(
        row_sum, (ArraySpec((94208, HIDDEN // 2), "uint32"),), {"places": ArraySpec((TOP_K, 8192), "int32")}
    ),
    "vision_attention/bfloat16": vision_case(BF16, patches=65536),
    "vision_attention/float32": vision_case(F32, patches=1024),
    "reduce_scatter/bfloat16": sum_case(reduce_scatter, BF16, 8192, 32, 128),
    "reduce_scatter/float32": sum_case(reduce_scatter, F32, 4096, HIDDEN, devices=4),
    "all_reduce/bfloat16": sum_case(all_reduce, BF16, 16, HIDDEN),
    "all_reduce/float32": sum_case(all_reduce, F32, 112, HIDDEN),
    "all_to_all/fp8_tokens": KernelCase(
        partial(all_to_all, rows=64 * 1024, axes=ALL_AXES),
        (ArraySpec((11264, 1152), "uint32"),),
        {"counts": ArraySpec((64, 64), "int32")},
        devices=64,
        topology="tpu7x:2x4x4",
    ),
}
