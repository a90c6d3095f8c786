"""What is measured on each document, and how far the mean over the documents can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks.pretrained.text import PROSE, Document
from vllm_ironwood.pilot.intervals import t_interval


@dataclass(frozen=True)
class Scores:
    """One document's. All but the last two are means over its prose, and losses and KL are in nats."""

    loss: float
    excess_loss: float  # over the baseline's
    kl: float  # KL(baseline || variant), over the whole vocabulary
    same_top_token: float
    needles_recalled: int
    needles: int


def own_logprobs(document: Document, logprobs: Tensor) -> Tensor:
    """Those of the document's own tokens. logprobs: [tokens - 1, vocab], where row i predicts token i + 1."""
    return logprobs.gather(1, torch.as_tensor(document.token_ids[1:, None]))[:, 0]


def score(document: Document, logprobs: Tensor, *, baseline: Tensor) -> Scores:
    """A needle is recalled if each of its tokens is the likeliest, given the right ones before it."""
    roles = document.roles[1:]

    def over_prose(values: Tensor) -> float:
        return values[roles == PROSE].double().mean().item()

    top_tokens = logprobs.argmax(1)
    is_right = top_tokens.numpy() == document.token_ids[1:]
    is_recalled = [is_right[roles == needle].all() for needle in np.unique(roles[roles >= 0])]
    losses = -own_logprobs(document, logprobs)
    return Scores(
        loss=over_prose(losses),
        excess_loss=over_prose(losses + own_logprobs(document, baseline)),
        kl=over_prose(torch.linalg.vecdot(baseline.exp(), baseline - logprobs)),
        same_top_token=over_prose(top_tokens == baseline.argmax(1)),
        needles_recalled=int(sum(is_recalled)),
        needles=len(is_recalled),
    )


def mean_and_margin(by_document: Sequence[float]) -> tuple[float, float]:
    """The margin is half of Student's confidence interval. Documents are the samples, as their tokens are related."""
    interval = t_interval(by_document)
    return float(np.mean(by_document)), (interval.high - interval.low) / 2


def summarise(documents: Sequence[Scores]) -> dict[str, float]:
    """The documents must have equally much prose, and equally many needles."""
    excess_loss, excess_margin = mean_and_margin([each.excess_loss for each in documents])
    figures = {
        "perplexity": math.exp(np.mean([each.loss for each in documents])),
        "perplexity_change": math.expm1(excess_loss),
        "perplexity_change_margin": math.exp(excess_loss) * math.sinh(excess_margin),
    }
    for name, values in {
        "kl": [each.kl for each in documents],
        "same_top_token": [each.same_top_token for each in documents],
        "recall": [each.needles_recalled / each.needles for each in documents],
    }.items():
        figures[name], figures[f"{name}_margin"] = mean_and_margin(values)
    return figures
