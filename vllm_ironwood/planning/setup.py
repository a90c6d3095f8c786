"""One way to serve a checkpoint: what the server would make of it, and the command that asks for it."""

import bisect
import json
import shlex
from dataclasses import dataclass

from vllm_ironwood.costs.dispatch import HOST_DEVICES
from vllm_ironwood.costs.memory import MemoryPlan, plan_memory, requests_that_fit, state_slots_with_caching
from vllm_ironwood.costs.precision import USUAL_PRECISION, default_precision
from vllm_ironwood.costs.sizing import TPU_ENCODER_CACHE_TOKENS, PoolFlags, plan_pools, step_tokens
from vllm_ironwood.planning.checkpoint import Checkpoint
from vllm_ironwood.specs import CODECS, TPU7X, Deployment, Layout, PagedLayout, Precision, RecurrentLayout, shard_of

DTYPE = "bfloat16"
PAGE_DTYPES = {"auto": DTYPE, "fp8": "float8_e4m3fn"} | {name: name for name in CODECS}  # by --kv-cache-dtype
VLLM_MEMORY_FRACTION = 0.92  # its default
STATE_SLOTS_PER_CONVERSATION = 3  # the running request's own state, and two that are cached
MOST_SEQS = 4096  # of a rank


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    layout: Layout
    kv_cache_dtype: str
    precision: Precision = USUAL_PRECISION
    drafts: int = 0
    memory_fraction: float = VLLM_MEMORY_FRACTION
    keeps_conversations: bool = False  # whether every request's conversation is to stay in the prefix cache
    split_ranks: int = 1

    def deployment(self, max_num_seqs: int) -> Deployment:
        shard = shard_of(self.checkpoint.model, self.layout)
        return Deployment(
            model=self.checkpoint.model,
            chip=TPU7X,
            layout=self.layout,
            max_num_seqs=max_num_seqs,
            max_tokens=step_tokens(devices=self.layout.tp, max_num_seqs=max_num_seqs),
            dtype=DTYPE,
            precision=self.precision,
            kernels="pallas",
            paged=PagedLayout.of(shard, dtype=PAGE_DTYPES[self.kv_cache_dtype], with_draft=bool(self.drafts)),
            recurrent=RecurrentLayout.of(shard, state_dtype=self.checkpoint.state_dtype, conv_dtype=DTYPE),
            drafts=self.drafts,
            encoder_cache_tokens=TPU_ENCODER_CACHE_TOKENS if self.checkpoint.model.vision else 0,
            split_ranks=self.split_ranks,
        )

    def memory(self, max_num_seqs: int, *, tokens: int) -> MemoryPlan:
        """Raise ValueError if not even one request of `tokens` fits beside what `max_num_seqs` requests reserve."""
        state_slots = self._state_slots(max_num_seqs)
        flags = PoolFlags(longest=tokens, memory_fraction=self.memory_fraction, state_slots=state_slots)
        return plan_pools(self.deployment(max_num_seqs), flags)

    def least_memory(self, *, tokens: int) -> MemoryPlan:
        """For one request, whether or not it fits."""
        deployment = self.deployment(1)
        pages = 1 + -(-tokens // deployment.paged.page_tokens)
        return plan_memory(deployment, pages=pages, state_slots=state_slots_with_caching(deployment, budget_bytes=None))

    def largest_max_num_seqs(self, *, tokens: int, limit: int = MOST_SEQS) -> int:
        """Raising it takes memory from the pages. This is the largest that requests of `tokens` can fill."""

        def too_many(max_num_seqs: int) -> bool:
            deployment = self.deployment(max_num_seqs)
            try:
                held = requests_that_fit(deployment, self.memory(max_num_seqs, tokens=tokens), tokens=tokens)
            except ValueError:
                return True
            return held < deployment.total_seqs or max_num_seqs * deployment.decode_tokens > deployment.max_tokens

        return bisect.bisect_left(range(1, limit), True, key=too_many) if too_many(limit) else limit

    def command(self, max_num_seqs: int, memory: MemoryPlan) -> str:
        """For the first host. Flags that would only repeat a default are left out."""
        pool_tokens = (memory.pages - 1) * self.deployment(max_num_seqs).paged.page_tokens
        usual = default_precision(self.deployment(1))
        additional: dict = {} if self.precision == usual else {"precision": self.precision}
        if state_slots := self._state_slots(max_num_seqs):
            additional["state_slots"] = state_slots
        drafting = {"method": "mtp", "num_speculative_tokens": self.drafts}
        flags = {
            "--data-parallel-size": self.layout.ranks,
            "--tensor-parallel-size": self.layout.tp,
            "--prefill-context-parallel-size": self.split_ranks if self.split_ranks > 1 else None,
            "--max-num-seqs": max_num_seqs,
            "--max-model-len": pool_tokens if pool_tokens < self.checkpoint.model.max_positions else None,
            "--dtype": None if self.checkpoint.dtype == DTYPE else DTYPE,
            "--quantization": self.checkpoint.quantization,
            "--kv-cache-dtype": None if self.kv_cache_dtype == "auto" else self.kv_cache_dtype,
            "--gpu-memory-utilization": None if self.memory_fraction == VLLM_MEMORY_FRACTION else self.memory_fraction,
            "--speculative-config": json.dumps(drafting) if self.drafts else None,
            "--additional-config": json.dumps(additional) if additional else None,
        }
        argv = [str(part) for flag, value in flags.items() if value for part in (flag, value)]
        if not self.checkpoint.model.vision:
            argv.append("--language-model-only")
        if (hosts := self.layout.devices // HOST_DEVICES) > 1:
            argv += ["--nnodes", str(hosts), "--master-addr", "FIRST_HOST", "--node-rank", "0"]
        return f"VLLM_PLUGINS=ironwood vllm serve {shlex.join([self.checkpoint.name, *argv])}"

    def _state_slots(self, max_num_seqs: int) -> int | None:
        return STATE_SLOTS_PER_CONVERSATION * max_num_seqs if self.keeps_conversations else None
