"""Every program that serving runs. Each is compiled from shapes alone, for real devices or a described topology."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.stages import Compiled

from vllm_ironwood.compilation.lowering import Lower, lower_for, platform_of
from vllm_ironwood.kernels import select_kernels
from vllm_ironwood.model.lora import Adapters, set_adapter
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.parallel.arrays import lower_zeros, partitions
from vllm_ironwood.runner.batch import packed_length, step_sizes
from vllm_ironwood.runner.device import copies
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.drafting import Checked, draft, draft_keys
from vllm_ironwood.runner.device.encoding import PatchBatch, encode
from vllm_ironwood.runner.device.forward import forward, set_pages
from vllm_ironwood.runner.device.progress import Progress
from vllm_ironwood.runner.device.sampling import grammar
from vllm_ironwood.runner.device.sampling.logprobs import logprobs, token_logprobs
from vllm_ironwood.runner.device.sampling.processors import LogitsProcessors, set_processors
from vllm_ironwood.runner.device.sampling.sample import sample
from vllm_ironwood.runner.device.sampling.thinking import Thinking
from vllm_ironwood.runner.host.blocks import kinds_of
from vllm_ironwood.runner.host.copy_streams import abstract_batch
from vllm_ironwood.specs import MAX_LOGPROB_TOKEN_IDS, Deployment


@dataclass(frozen=True)
class Signatures:
    """The sharded shapes of all that the programs take and return."""

    weights: QwenWeights
    caches: Caches
    progress: Progress
    processors: LogitsProcessors
    new_processors: LogitsProcessors  # for one request
    thinking: Thinking
    new_thinking: Thinking
    adapters: Adapters  # empty without LoRA, as is the next
    new_adapter: Adapters
    masks: Any
    new_masks: Any
    new_mask_places: Any
    new_pages: Any  # a row of the page table
    packed: Any
    hidden: Any
    by_request: Any  # an int32 for each request index
    logprob_token_ids: Any  # likewise, the tokens to score
    scalar: Any
    patches: dict[int, PatchBatch]  # by bucket

    @classmethod
    def of(cls, deployment: Deployment, mesh: Mesh, *, pages: int, state_slots: int) -> "Signatures":
        shapes = Shapes(deployment, mesh)
        int32 = partial(shapes.array, dtype=jnp.int32)
        mask_words = deployment.padded_vocab // grammar.BITS
        return cls(
            weights=QwenWeights.abstract(deployment, mesh),
            caches=Caches.abstract(deployment, mesh, pages=pages, state_slots=state_slots),
            progress=Progress.abstract(shapes),
            processors=LogitsProcessors.abstract(shapes, deployment.total_seqs),
            new_processors=LogitsProcessors.abstract(shapes, 1),
            thinking=Thinking.abstract(shapes, deployment.total_seqs),
            new_thinking=Thinking.abstract(shapes, 1),
            adapters=shapes.adapters(deployment.lora.slots) if deployment.lora else {},
            new_adapter=shapes.adapters(1) if deployment.lora else {},
            masks=int32(deployment.decode_tokens * deployment.total_seqs, mask_words, split=1),
            new_masks=int32(grammar.MASKS_PER_TRANSFER, mask_words, split=1),
            new_mask_places=int32(grammar.MASKS_PER_TRANSFER),
            new_pages=int32(deployment.page_table_columns),
            packed=int32(packed_length(deployment)),
            hidden=shapes.array(deployment.devices * deployment.token_buckets[-1], deployment.model.hidden, split=0),
            by_request=int32(deployment.total_seqs),
            logprob_token_ids=int32(deployment.total_seqs, MAX_LOGPROB_TOKEN_IDS),
            scalar=int32(),
            patches={bucket: PatchBatch.abstract(shapes, bucket) for bucket in deployment.patch_buckets},
        )

    @property
    def targets(self) -> dict[str, Any]:
        """The tokens that each of the scoring programs takes."""
        return {"logprobs": self.by_request, "token_logprobs": self.logprob_token_ids}


def define_programs(
    deployment: Deployment, mesh: Mesh, shapes: Signatures, *, with_budgets: bool = False
) -> dict[str, Lower]:
    """For each program by name, a function that lowers it.

    A program that changes state takes it first, donated, and returns it first. Those for thinking budgets are there
    if the deployment has its markers, or `with_budgets`.
    """
    kernels = select_kernels(deployment.kernels, chip=deployment.chip, references=deployment.references)
    options = compiler_options(deployment, mesh)
    programs: dict[str, Lower] = {}

    def add(name: str, function: Callable, takes: tuple, returns: Any, *, donate: bool = True) -> None:
        in_specs, out_specs = partitions((takes, returns))
        mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        mapped.__name__ = name  # what a profile calls it
        jitted = jax.jit(mapped, donate_argnums=(0,) if donate else (), keep_unused=True, compiler_options=options)
        programs[name] = partial(lower_for, mesh, jitted, *takes)

    caches = shapes.caches
    weights = shapes.weights
    everywhere = shapes.scalar  # stands for any results that are the same on all devices
    sampled = (shapes.by_request,) * deployment.decode_tokens
    settings: dict[str, Any] = {"deployment": deployment, "kernels": kernels}

    takes: tuple = caches, weights, shapes.progress, shapes.packed, shapes.adapters
    for size in step_sizes(deployment):
        function = partial(forward, tokens=size.bucket, splits=size.splits, **settings)
        add(f"forward_{size}", function, takes, returns=(caches, shapes.hidden, shapes.by_request, everywhere))
    for bucket, patches in shapes.patches.items():
        add(f"encode_{bucket}", partial(encode, **settings), takes=(caches, weights.vision, patches), returns=caches)
    if deployment.drafts:
        takes = caches, weights, Checked(shapes.packed, shapes.hidden, sampled, shapes.progress, shapes.progress)
        add("draft", partial(draft, **settings), takes, returns=(caches, shapes.progress))
        for size in step_sizes(deployment):
            store_keys = partial(draft_keys, tokens=size.bucket, splits=size.splits, **settings)
            add(f"draft_keys_{size}", store_keys, takes, returns=caches)

    def add_sample(name: str, processors: LogitsProcessors) -> None:
        to_score = shapes.logprob_token_ids if deployment.returns_processed else None
        takes = processors, weights.vocabulary, shapes.hidden, shapes.masks, shapes.progress, shapes.packed, to_score
        add(
            name,
            partial(sample, deployment=deployment),
            takes,
            returns=(processors, shapes.progress, sampled, everywhere),
        )

    add_sample("sample", shapes.processors)
    if with_budgets or deployment.thinking:
        add_sample("sample_with_budgets", replace(shapes.processors, thinking=shapes.thinking))
        add(
            "set_budget", set_processors, (shapes.thinking, shapes.new_thinking, shapes.scalar), returns=shapes.thinking
        )
    for score in logprobs, token_logprobs:
        takes = weights.vocabulary, shapes.hidden, shapes.by_request, shapes.targets[score.__name__]
        add(score.__name__, partial(score, deployment=deployment), takes, returns=everywhere, donate=False)
    takes = shapes.processors, shapes.new_processors, shapes.scalar
    add("set_rules", set_processors, takes, returns=shapes.processors)
    add("set_masks", grammar.set_masks, (shapes.masks, shapes.new_masks, shapes.new_mask_places), returns=shapes.masks)
    add("set_pages", set_pages, takes=(caches, shapes.new_pages, shapes.scalar), returns=caches)
    if deployment.lora:
        add("set_adapter", set_adapter, (shapes.adapters, shapes.new_adapter, shapes.scalar), returns=shapes.adapters)
    for kind in kinds_of(deployment) if deployment.pages_per_move else ():
        indices, blocks = abstract_batch(kind, Shapes(deployment, mesh))
        read = partial(copies.read_blocks, pool_name=kind.name, names=kind.shard)
        write = partial(copies.write_blocks, pool_name=kind.name)
        add(f"read_{kind.name}", read, takes=(caches, indices), returns=blocks, donate=False)
        add(f"write_{kind.name}", write, takes=(caches, indices, blocks), returns=caches)
    return programs


def define_state(shapes: Signatures) -> dict[str, Lower]:
    """The program that makes the runner's state. It is no part of a step."""
    state = shapes.caches, shapes.processors, shapes.masks, shapes.progress, shapes.adapters
    # It must be born in the steps' tiling: there is no room for a copy of the pools.
    return {"zero_state": partial(lower_zeros, state, _tiling_options(shapes.scalar.sharding.mesh))}


def weight_formats(deployment: Deployment, compiled: Mapping[str, Compiled]) -> QwenWeights:
    """The layouts in which the steps take the weights."""
    (_, weights, *_), _ = compiled[f"forward_{deployment.token_buckets[0]}"].input_formats
    return weights


def compiler_options(deployment: Deployment, mesh: Mesh) -> dict[str, Any]:
    if deployment.kernels == "interpret":
        # Its time goes into calls to Python, which no optimisation makes quicker.
        return {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return _tiling_options(mesh)


def _tiling_options(mesh: Mesh) -> dict[str, Any]:
    """XLA would otherwise tile bfloat16 differently inside a loop, and copy every such stack on the way in."""
    return {"xla_tpu_control_large_2nd_minor_layout_for_x16": False} if platform_of(mesh) == "tpu" else {}
