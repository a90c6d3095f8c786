"""The parallel sizes, limits, formats and hints that were given. vLLM must not act on them, so they are set aside."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_ironwood.costs.sizing import step_tokens
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.config.speculation import MAX_DRAFTS
from vllm_ironwood.specs import Layout

KEY = "_sizes"  # in the additional config
DEFAULT_TOTAL_SEQS = 512
HOLD_OPTIONS = ("prefill_hold_ttft_weight", "prefill_hold_max_wait")


@dataclass(frozen=True)
class Sizes:
    data_parallel_size: int
    tensor_parallel_size: int
    prefill_context_parallel_size: int
    enable_prefill_hold: bool | None  # vLLM would refuse it, once it sees a single rank
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    max_num_scheduled_tokens: int | None
    kv_cache_dtype: str  # vLLM replaces "auto" with what a ModelOpt checkpoint suggests
    quantization: str | None  # and this with the checkpoint's method
    hints: Sequence[str] = ()  # the flags that were given and have no effect here

    @classmethod
    def of(cls, args: EngineArgs) -> "Sizes":
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls) if field.name != "hints"})

    def holds_prefills(self, ranks: int) -> bool:
        """A single rank has no others to wait for, and gains little from fuller steps of its own."""
        return ranks > 1 if self.enable_prefill_hold is None else self.enable_prefill_hold

    def layout(self, strategy: dict[str, Any]) -> Layout | None:
        """None leaves the choice to us. `strategy` is tpu-inference's, which makes ranks out of the tensor size."""
        tensor_size = self.tensor_parallel_size
        dp_attention = strategy.get("enable_dp_attention")
        ranks = strategy.get("attn_dp_size", tensor_size if dp_attention else 1)
        if type(ranks) is not int or ranks < 1 or tensor_size % ranks or (ranks > 1 and not dp_attention):
            raise ValueError(
                f'Cannot use "attn_dp_size": {ranks!r}; give "enable_dp_attention": true, and a divisor of '
                f"--tensor-parallel-size, which is {tensor_size}."
            )
        layout = Layout(self.data_parallel_size * ranks, tensor_size // ranks)
        return layout if layout.devices > 1 or "attn_dp_size" in strategy else None


def refuse_bad_sizes(args: EngineArgs, refusals: Refusals, *, headless: bool) -> None:
    for name, size in asdict(Sizes.of(args)).items():
        if type(size) is int and size < 1:
            refusals.add(f"--{name.replace('_', '-')} cannot be {size}; use 1 or more.")
    if not 0 <= args.node_rank < args.nnodes:
        refusals.add(f"--node-rank {args.node_rank} needs --nnodes; give the number of hosts, and count from 0.")
    elif args.nnodes > 1 and headless != (args.node_rank > 0):
        refusals.add("Only the host with --node-rank 0 takes requests; pass --headless on all the others.")


def settle_prefill_hold(args: EngineArgs, refusals: Refusals) -> None:
    """It is None unless it was given. Its options turn it on, and vLLM's other way to align prefills off."""
    if isinstance(args.additional_config, dict) and KEY in args.additional_config:  # by an earlier process
        return
    has_interval = args.prefill_schedule_interval > 1
    options = [name for name in HOLD_OPTIONS if getattr(args, name) != getattr(EngineArgs, name)]
    if args.enable_prefill_hold is None and (has_interval or options):
        args.enable_prefill_hold = not has_interval
    if args.enable_prefill_hold and has_interval:
        refusals.add("Remove --enable-prefill-hold or --prefill-schedule-interval: each decides when prompts run.")
    for name in () if args.enable_prefill_hold else options:
        refusals.add(f"The prefill hold is off; remove --{name.replace('_', '-')}, or pass --enable-prefill-hold.")


def set_sizes_aside(args: EngineArgs, *, hints: Sequence[str]) -> None:
    """One JAX process drives all of a host's devices, so vLLM must start one engine, with one worker on each host."""
    if KEY in args.additional_config:
        return
    sizes = replace(Sizes.of(args), hints=hints)
    args.additional_config = {KEY: asdict(sizes), **args.additional_config}
    args.quantization = None
    args.data_parallel_size = 1
    args.data_parallel_size_local = None
    args.prefill_context_parallel_size = 1
    args.enable_prefill_hold = False
    args.tensor_parallel_size = args.nnodes
    args.distributed_executor_backend = "mp" if args.nnodes > 1 else "uni"
    # Each rank's scheduler gets its true limits from the worker. These only size what the ranks share.
    max_num_seqs = sizes.max_num_seqs or DEFAULT_TOTAL_SEQS
    args.max_num_batched_tokens = sizes.max_num_batched_tokens or step_tokens(devices=1, max_num_seqs=max_num_seqs)
    args.max_num_seqs = min(max_num_seqs, args.max_num_batched_tokens)
    if args.enable_lora and args.enable_chunked_prefill is not False:
        # With adapters vLLM wants room in one step for every request's drafts. Our ranks need none.
        args.max_num_batched_tokens = max(args.max_num_batched_tokens, args.max_num_seqs * (1 + MAX_DRAFTS))
