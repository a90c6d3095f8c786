"""Every layout and precision for a load: what fits, and the range of its projected speed and cost."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vllm_ironwood.costs.dispatch import HOST_DEVICES
from vllm_ironwood.costs.memory import MemoryPlan, gib
from vllm_ironwood.costs.precision import check_precision, default_precision
from vllm_ironwood.costs.service import Load, Pace, Service
from vllm_ironwood.costs.work import overlapped
from vllm_ironwood.planning.checkpoint import Checkpoint
from vllm_ironwood.planning.setup import Setup
from vllm_ironwood.specs import TPU7X, Layout, Precision, layouts_for

SLICE_CHIPS = (4, 8, 16, 32, 64)  # whole hosts


@dataclass(frozen=True)
class Question:
    """Checkpoints, precisions and page formats are each in the order of preference."""

    checkpoints: Sequence[Checkpoint]
    load: Load
    chips: int | None  # None for the fewest hosts that hold a request
    dollars_per_chip_hour: float
    first_token_seconds: float | None  # a goal, as is the next
    tokens_per_second_per_user: float | None
    precisions: Sequence[Precision]  # none for each checkpoint's default
    kv_cache_dtypes: Sequence[str]
    drafts: int
    memory_fraction: float
    split_ranks: int = 1

    def __post_init__(self) -> None:
        if self.split_ranks < 1:
            raise ValueError(f"--prefill-context-parallel-size cannot be {self.split_ranks}; use 1 or more.")
        for checkpoint in self.checkpoints:
            if self.load.tokens > (most := checkpoint.model.max_positions):
                raise ValueError(f"{checkpoint.name} has {most:,} positions; lower --input-tokens or --output-tokens.")
            if self.drafts and checkpoint.draft_layers != 1:
                raise ValueError(f"{checkpoint.name} has no draft head of one layer; remove --drafts.")
        if not 1 <= (length := self.load.acceptance_length) <= 1 + self.drafts:
            raise ValueError(
                f"--drafts {self.drafts} cannot give an --acceptance-length of {length:g}; use 1 to {1 + self.drafts}."
            )


@dataclass(frozen=True)
class Range:
    """Both ends are projections."""

    slow: float  # at the efficiency that the peer reached
    bound: float  # at the hardware's peak rates, with all kinds of work overlapping


@dataclass(frozen=True)
class Projection:
    running: int
    decode_bound_by: str
    prefill_bound_by: str
    tokens_per_second_per_chip: Range  # input and output together, as in the first of the costs
    tokens_per_second_per_user: Range
    first_token_seconds: Range
    dollars_per_million_tokens: Range
    dollars_per_million_output_tokens: Range

    def shortfall(self, question: Question, end: Literal["slow", "bound"]) -> float:
        """Above 1, the factor by which the worse goal is missed."""
        speed = (question.tokens_per_second_per_user or 0) / getattr(self.tokens_per_second_per_user, end)
        return max(speed, getattr(self.first_token_seconds, end) / (question.first_token_seconds or float("inf")))

    def goals(self, question: Question) -> Literal["met", "possible", "missed"]:
        """Met at both ends of the range, only towards the bound, or at neither."""
        if self.shortfall(question, "slow") <= 1:
            return "met"
        return "possible" if self.shortfall(question, "bound") <= 1 else "missed"


@dataclass(frozen=True)
class Option:
    setup: Setup
    most_requests: int
    max_num_seqs: int  # of a rank, for this load
    memory: MemoryPlan
    projection: Projection
    goals: str  # see `Projection.goals`


@dataclass(frozen=True)
class Misfit:
    setup: Setup
    memory: MemoryPlan  # what one request would need


def list_options(question: Question, slow: Pace) -> list[Option | Misfit]:
    """Raise ValueError if none fits."""
    for chips in [question.chips] if question.chips else SLICE_CHIPS:
        options = [_option(setup, question, slow) for setup in _setups(question, chips)]
        misfits = [option for option in options if isinstance(option, Misfit)]
        if len(misfits) < len(options):
            return options
    if not misfits and question.split_ranks > 1 and (unsplit := _setups(replace(question, split_ranks=1), chips)):
        counts = ", ".join(map(str, sorted({setup.layout.ranks for setup in unsplit})))
        raise ValueError(
            f"--prefill-context-parallel-size {question.split_ranks} must divide the data-parallel ranks, and the "
            f"layouts on {chips} chip(s) have {counts}; use one of those numbers."
        )
    if not misfits:
        raise ValueError(f"No layout splits the model over {chips} chips; give another --chips.")
    least = min(misfits, key=lambda misfit: misfit.memory.total_bytes)
    raise ValueError(
        f"Nothing fits on {chips} chip(s). For one request under {least.setup.layout}, each device needs "
        f"{least.memory}, and may use {gib(question.memory_fraction * TPU7X.hbm_bytes)}. "
        "Raise --chips or --gpu-memory-utilization, or use a smaller checkpoint."
    )


def project(setup: Setup, question: Question, slow: Pace, *, max_num_seqs: int) -> Projection:
    load = question.load
    chips = setup.layout.devices / TPU7X.devices_per_chip
    running = min(load.concurrency, max_num_seqs * setup.layout.ranks)
    service = Service.of(setup.deployment(max_num_seqs), load, running=running)

    def ends(figure: Callable[[Pace], float]) -> Range:
        return Range(figure(slow), figure(overlapped))

    def dollars(pace: Pace) -> float:
        return 1e6 * chips * question.dollars_per_chip_hour / 3600 / service.tokens_per_second(pace)

    return Projection(
        running=service.running,
        decode_bound_by=service.decode.bound_by,
        prefill_bound_by=service.prefill.bound_by,
        tokens_per_second_per_chip=ends(lambda pace: service.tokens_per_second(pace) / chips),
        tokens_per_second_per_user=ends(service.tokens_per_second_per_user),
        first_token_seconds=ends(service.first_token_seconds),
        dollars_per_million_tokens=ends(dollars),
        dollars_per_million_output_tokens=ends(lambda pace: dollars(pace) * load.tokens / load.output_tokens),
    )


def _setups(question: Question, chips: int) -> list[Setup]:
    """A rank that spans hosts is left out: its collectives' delays would count most, and they are not modelled."""
    return [
        Setup(
            checkpoint,
            layout,
            pages,
            precision,
            question.drafts,
            question.memory_fraction,
            keeps_conversations=question.load.cache_hit_rate > 0,
            split_ranks=question.split_ranks,
        )
        for checkpoint in question.checkpoints
        for precision, pages, layout in itertools.product(
            _precisions(question, checkpoint),
            question.kv_cache_dtypes,
            layouts_for(checkpoint.model, chips * TPU7X.devices_per_chip),
        )
        if layout.tp <= HOST_DEVICES and layout.ranks % question.split_ranks == 0
    ]


def _precisions(question: Question, checkpoint: Checkpoint) -> Sequence[Precision]:
    """Raise ValueError for one that the server would refuse. To an unquantised checkpoint all are the same."""
    deployment = Setup(checkpoint, Layout(1), "auto", drafts=question.drafts).deployment(1)
    if not question.precisions or not checkpoint.model.quantization.method:
        return [default_precision(deployment)]
    for precision in question.precisions:
        check_precision(replace(deployment, precision=precision))
    return question.precisions


def _option(setup: Setup, question: Question, slow: Pace) -> Option | Misfit:
    try:
        setup.memory(1, tokens=question.load.tokens)
    except ValueError:
        return Misfit(setup, setup.least_memory(tokens=question.load.tokens))
    most = setup.largest_max_num_seqs(tokens=question.load.tokens)
    max_num_seqs = min(most, -(-question.load.concurrency // setup.layout.ranks))
    memory = setup.memory(max_num_seqs, tokens=question.load.tokens)
    projection = project(setup, question, slow, max_num_seqs=max_num_seqs)
    return Option(setup, most * setup.layout.ranks, max_num_seqs, memory, projection, projection.goals(question))
