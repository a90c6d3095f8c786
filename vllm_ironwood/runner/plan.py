"""What the runner is asked to do in a step, and what it answers. vLLM's types stop short of these."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_ironwood.specs import Adapter
from vllm_ironwood.state_cache.writes import StateOrder

NO_TOKEN = -1  # sampled when every token is ruled out
NOT_A_NUMBER = -2  # sampled when the logits, or a hidden state of the prompt, are not finite
NOT_SAMPLED = -3  # in mid-prompt, and after a draft that was rejected


@dataclass(frozen=True)
class Sampling:
    """One request's sampling parameters, with vLLM's meanings. The defaults change nothing."""

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_token_ids: Collection[int] = ()
    has_grammar: bool = False
    thinking_budget: int | None = None
    wants_logprobs: bool = False
    logprob_token_ids: Sequence[int] = ()  # to score in place of the likeliest
    prompt_logprobs: int | None = None
    prompt_logprob_token_ids: Any = None  # i32[positions, n], padded with -1
    prompt_logprobs_start: int = 0  # the first position of both
    routed_experts_start: int = 0

    @property
    def has_processors(self) -> bool:
        """Whether anything but a grammar treats some tokens differently from others."""
        penalised = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        banned = self.allowed_token_ids or self.bad_words or self.min_tokens
        return bool(penalised or banned or self.logit_bias or self.thinking_budget is not None)


@dataclass(frozen=True)
class MultimodalItem:
    """An image or a video."""

    key: str  # the same for the same content
    grid: tuple[int, ...]  # of patches: frames, rows and columns
    indices: Any  # i32[tokens], rising: its placeholders in the prompt. A video has timestamps between its frames
    pixels: Any  # [patches, patch_values], or None if a cached prefix covers it


@dataclass(frozen=True)
class NewRequest:
    """A request that starts, or starts again after it was preempted."""

    id: str
    rank: int
    token_ids: Sequence[int]  # the prompt, then whatever was generated before a preemption
    prompt_length: int
    sampling: Sampling
    cached_tokens: int = 0  # a prefix that is not computed again. One from another server may end inside a page
    cached_pages: Sequence[int] = ()
    mm_items: Sequence[MultimodalItem] = ()  # in the prompt's order
    adapter: Adapter | None = None


@dataclass(frozen=True)
class StepPlan:
    """Applied in the order of its fields, except that multimodal items are encoded before anything is computed."""

    released: list[str] = field(default_factory=list)  # finished, aborted or preempted
    admitted: list[NewRequest] = field(default_factory=list)
    state_orders: dict[str, StateOrder] = field(default_factory=dict)  # by request, as are the next three
    new_pages: dict[str, Sequence[int]] = field(default_factory=dict)
    scheduled: dict[str, int] = field(default_factory=dict)  # tokens to compute
    slices: dict[str, list[int]] = field(default_factory=dict)  # of a split chunk: the tokens on each rank of its group
    forgotten: list[tuple[int, str]] = field(default_factory=list)  # multimodal items, by rank and key
    to_encode: dict[str, Sequence[int]] = field(default_factory=dict)  # by request, which of its items


class Logprobs(NamedTuple):
    """For each position, the chosen token and then the likeliest ones. The arrays are JAX's or NumPy's."""

    token_ids: Any  # i32[positions, 1 + n]
    values: Any  # f32[positions, 1 + n]
    ranks: Any  # i32[positions]: the chosen token's, from 1


class Scores(NamedTuple):
    """One position of each request."""

    logprobs: Logprobs
    of_token_ids: Any  # f32[requests, n], for `Sampling.logprob_token_ids`; None if no request names any


@dataclass(frozen=True)
class StepResult:
    """Requests are in the order of `StepPlan.scheduled`."""

    token_ids: list[list[int]]  # empty in mid-prompt, and for a request that failed
    logprobs: Logprobs | None  # `decode_tokens` positions for each request; None if no request asked
    prompt_logprobs: dict[str, Logprobs]  # whole, in the step that ends a prompt
    prompt_token_logprobs: dict[str, Any]  # likewise, for `Sampling.prompt_logprob_token_ids`
    routed_experts: dict[str, Any]  # [tokens, layers, top_k]: those not yet returned, up to the last sample's input
    failures: dict[str, int]  # NO_TOKEN or NOT_A_NUMBER
