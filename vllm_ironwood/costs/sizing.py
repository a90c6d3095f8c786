"""The sizes that a server picks where its flags leave them open. `ironwood plan` comes here too, so the two agree."""

from dataclasses import dataclass

from vllm_ironwood.costs.memory import MemoryPlan, gib, plan_memory, state_slots_with_caching
from vllm_ironwood.specs import Deployment

DEFAULT_TOKENS = 1024  # in a step, for each device of a rank
TPU_ENCODER_CACHE_TOKENS = 16384  # the 16.7 megapixels that the published preprocessor allows
CPU_POOL_TOKENS = {"reference": 32768, "interpret": 4096}  # per rank; the interpreter copies a pool to use it


@dataclass(frozen=True)
class PoolFlags:
    longest: int  # the tokens of a request that must fit
    memory_fraction: float
    caches_prefixes: bool = True
    state_slots: int | None = None  # per rank, without the null one
    pages: int | None = None


def step_tokens(*, devices: int, max_num_seqs: int) -> int:
    """For a rank of `devices`."""
    return max(DEFAULT_TOKENS * devices, max_num_seqs)


def plan_pools(deployment: Deployment, flags: PoolFlags, *, on_tpu: bool = True) -> MemoryPlan:
    """Raise ValueError, with the arithmetic, if the deployment does not fit."""
    budget_bytes = deployment.chip.hbm_bytes
    usable_bytes = int(budget_bytes * flags.memory_fraction)
    if flags.state_slots and flags.state_slots <= deployment.max_num_seqs:
        raise ValueError(f'"state_slots" must be above a rank\'s --max-num-seqs, which is {deployment.max_num_seqs}.')
    state_slots = 1 + (flags.state_slots or deployment.max_num_seqs)
    if flags.caches_prefixes and not flags.state_slots:
        state_slots = state_slots_with_caching(deployment, budget_bytes=usable_bytes if on_tpu else None)
    if flags.pages is not None:
        pages = flags.pages
    elif on_tpu:
        budget_bytes = usable_bytes
        rest = plan_memory(deployment, pages=0, state_slots=state_slots)
        pages = max(0, (budget_bytes - rest.total_bytes) // rest.page_bytes)  # they get all that is left
    else:
        pages = 1 + CPU_POOL_TOKENS[deployment.kernels] // deployment.paged.page_tokens

    needed = 1 + -(-flags.longest // deployment.paged.page_tokens)
    plan = plan_memory(deployment, pages=max(pages, needed), state_slots=state_slots)
    if on_tpu and plan.total_bytes > budget_bytes:
        raise ValueError(
            f"The deployment does not fit. Each device needs {plan}, and may use {gib(budget_bytes)} of its "
            f"{gib(deployment.chip.hbm_bytes)}. Lower --max-num-seqs or --max-model-len, pass --kv-cache-dtype fp8, "
            "raise --gpu-memory-utilization, or use more devices or a smaller checkpoint."
        )
    if pages < needed:
        raise ValueError(
            f"A request of {flags.longest:,} tokens needs a pool of {needed:,} pages, and a rank has {pages:,}. "
            f"Lower --max-model-len, or pass --num-gpu-blocks-override {needed}."
        )
    return plan
