"""Everything, the pool sizes aside, that decides what the programs compute. The longest request is not among it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from vllm_ironwood.specs.arrays import LANES, PACKED_ROWS, round_up
from vllm_ironwood.specs.chip import Chip
from vllm_ironwood.specs.formats import Form, Format
from vllm_ironwood.specs.kernel_choice import KernelChoice, KernelsName, Operation
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.lora import ADAPTABLE, LoraSpec
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.paged_layout import PagedLayout
from vllm_ironwood.specs.quantization import EXPERTS, is_expert
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout
from vllm_ironwood.specs.sampler import LogprobsMode, ThinkingMarkers
from vllm_ironwood.specs.shards import padded_vocab, shard_of
from vllm_ironwood.specs.weight import WeightSpec
from vllm_ironwood.specs.weights import weights_of

Precision = Literal["balanced", "fast", "checkpoint"]

SMALLEST_BUCKET = PACKED_ROWS
SMALLEST_SPLIT_BUCKET = 256  # below it, sending the states costs more than the step saves
FEWEST_PATCHES = 1024
BUCKET_GROWTH = 4  # each bucket is a program to compile, so they are few


@dataclass(frozen=True)
class Deployment:
    model: ModelSpec
    chip: Chip
    layout: Layout
    max_num_seqs: int  # running requests per rank
    max_tokens: int  # per rank and step
    dtype: str  # of activations and unquantised weights
    precision: Precision
    kernels: KernelsName  # of every operation but the `references`
    paged: PagedLayout  # of one device, as is the next
    recurrent: RecurrentLayout
    max_logprobs: int = 20
    bad_word_tokens: int = 1024  # per request, all words together
    drafts: int = 0  # per request and step
    encoder_cache_tokens: int = 0  # the most of one image or video, and of all that a rank keeps encoded
    pages_per_move: int = 0  # that a rank copies to or from the host at once; 0 if its caches stay where they are
    split_ranks: int = 1  # context-parallel prefill: a chunk may be split over a group of this many consecutive ranks
    logprobs_mode: LogprobsMode = "raw_logprobs"
    lora: LoraSpec | None = None
    returns_routed_experts: bool = False
    references: tuple[Operation, ...] = ()
    # The repr is the stored programs' key, and no program depends on these two.
    unchecked: tuple[Operation, ...] = field(default=(), repr=False)  # the kernels that skip their check
    thinking: ThinkingMarkers | None = field(default=None, repr=False)  # without them no request has a budget

    def __post_init__(self) -> None:
        self.layout.check(self.model, split_ranks=self.split_ranks)
        # A state kept at a block's end can be a step behind, and the buffer must then take that step and the next.
        if self.recurrent.replay_tokens < (needed := 3 * self.decode_tokens - 2):
            raise ValueError(f"{self.drafts} drafts need --replayssm-buffer-len {needed} or more.")
        if self.max_tokens < self.decode_tokens:
            raise ValueError(f"{self.drafts} drafts need --max-num-batched-tokens {self.decode_tokens} or more.")

    @property
    def decode_tokens(self) -> int:
        """The most that a decoding sequence has in a step."""
        return 1 + self.drafts

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def devices(self) -> int:
        return self.layout.devices

    @property
    def shard(self) -> ModelSpec:
        return shard_of(self.model, self.layout)

    @property
    def total_seqs(self) -> int:
        return self.ranks * self.max_num_seqs

    @property
    def max_rank_tokens(self) -> int:
        """The most of one rank's requests in a step, with those that other ranks compute for it."""
        return self.split_ranks * self.max_tokens

    def group_of(self, rank: int) -> range:
        """The ranks over which its prompts may be split."""
        first = rank - rank % self.split_ranks
        return range(first, first + self.split_ranks)

    @property
    def fp8_activations(self) -> bool:
        """Whether tokens go to the routed experts in FP8."""
        return self.form(EXPERTS[0]).takes_fp8

    @property
    def scales_pages(self) -> bool:
        """Whether keys and values are divided by the checkpoint's scales on their way into the pages."""
        return self.model.quantization.kv_format == "FP8" and self.paged.dtype == "float8_e4m3fn"

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return weights_of(self.model, self.layout, with_draft=bool(self.drafts), with_kv_scales=self.scales_pages)

    @property
    def adaptable_weights(self) -> tuple[WeightSpec, ...]:
        return tuple(weight for weight in self.weights if weight.path in ADAPTABLE)

    @property
    def returns_logits(self) -> bool:
        """In place of logprobs."""
        return self.logprobs_mode.endswith("_logits")

    @property
    def returns_processed(self) -> bool:
        """Whether a sampled token is scored after the logits processors, the temperature and the cutoff."""
        return self.logprobs_mode.startswith("processed_")

    @property
    def expert_id_dtype(self) -> str:
        """In which clients get the routed experts."""
        assert self.model.experts
        return "uint8" if self.model.experts.count <= 256 else "uint16"

    @property
    def kernel_choice(self) -> KernelChoice:
        return KernelChoice(self.kernels, self.references, self.unchecked)

    def uses_kernel(self, operation: Operation) -> bool:
        """Whether it would run its Pallas kernel, compiled or interpreted, rather than its reference."""
        return self.kernels != "reference" and operation not in self.references

    def form(self, path: str) -> Form:
        """How the devices hold the matrix at this path in `QwenWeights`."""
        format = self.model.quantization.held(path)
        routed = is_expert(path)
        may_round = self.precision == "fast" or (self.precision == "balanced" and routed)
        if format.group:  # only the routed experts are many enough to be worth rounding
            return Form(format, self.dtype, takes_fp8=may_round and routed)
        has_no_kernel = format.is_integer or format is Format.MIXED
        if may_round and format is not Format.PLAIN:
            return Form(Format.FP8_CHANNEL if has_no_kernel else format, self.dtype, takes_fp8=True)
        # The experts' kernel takes a scale for each column only with FP8 activations.
        is_widened = has_no_kernel or (routed and format is Format.FP8_CHANNEL)
        return Form(Format.PLAIN if is_widened else format, self.dtype)

    def form_of(self, weight: WeightSpec) -> Form:
        return replace(self.form(weight.path), dtype=weight.dtype or self.dtype)

    @property
    def padded_vocab(self) -> int:
        return padded_vocab(self.model, self.layout)

    @property
    def page_table_columns(self) -> int:
        return round_up(self.model.max_positions, self.paged.page_tokens * LANES) // self.paged.page_tokens

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        """The sizes that a rank's tokens are padded to, smallest first. One of them just fits a full decode step."""
        if self.kernels == "interpret":  # its programs are slow to compile, and padding costs them little
            return tuple(sorted({self.padded(1), self.padded(self.max_tokens)}))
        decode = min(self.max_num_seqs * self.decode_tokens, self.max_tokens)
        # With drafts, padding costs enough on the links for a half-full step to deserve a bucket too.
        buckets = {self.padded(size) for size in (1, decode, -(-decode // 2) if self.drafts else 1)}
        if self.max_num_seqs >= SMALLEST_BUCKET * BUCKET_GROWTH**2:  # so many that far fewer often run
            buckets.add(self.padded(decode // BUCKET_GROWTH))
        tokens = self.max_tokens
        while tokens >= min(2 * decode, self.max_tokens) and tokens > SMALLEST_BUCKET:
            buckets.add(self.padded(tokens))
            tokens //= BUCKET_GROWTH
        return tuple(sorted(buckets))

    @cached_property
    def split_buckets(self) -> tuple[int, ...]:
        """Those of the steps in which a chunk is split. Each such step has a fixed cost, so they lie closer."""
        if self.split_ranks == 1:
            return ()
        sizes = () if self.kernels == "interpret" else (self.max_tokens // 4, self.max_tokens // 2)
        return *(self.padded(size) for size in sizes if size >= SMALLEST_SPLIT_BUCKET), self.token_buckets[-1]

    @cached_property
    def all_buckets(self) -> tuple[int, ...]:
        return tuple(sorted({*self.token_buckets, *self.split_buckets}))

    def bucket_for(self, tokens: float, *, split: bool = False) -> int:
        """The smallest that holds the busiest rank's `tokens`."""
        return next(bucket for bucket in (self.split_buckets if split else self.token_buckets) if bucket >= tokens)

    @property
    def encoder_cache_size(self) -> int:
        return round_up(self.ranks * self.encoder_cache_tokens, self.devices)

    @property
    def patch_buckets(self) -> tuple[int, ...]:
        """The sizes that the patches of all devices together are padded to, smallest first."""
        if not self.model.vision:
            return ()
        sizes = [self.encoder_cache_tokens * self.model.vision.token_patches]
        while sizes[-1] // BUCKET_GROWTH >= FEWEST_PATCHES:
            sizes.append(sizes[-1] // BUCKET_GROWTH)
        return tuple(sorted({round_up(size, self.devices * LANES) for size in sizes}))

    def padded(self, tokens: int) -> int:
        """Tokens that are sharded over a rank's devices must make whole tiles on each."""
        sharded = SMALLEST_BUCKET * self.layout.tp
        return round_up(tokens, sharded if self.layout.shards_tokens or tokens > sharded else SMALLEST_BUCKET)
