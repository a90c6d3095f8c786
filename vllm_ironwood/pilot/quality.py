"""Scores an endpoint's answers, against the expected ones and against the baseline's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_ironwood.pilot.intervals import Interval, binomial_interval, paired_drop_interval
from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.store import Outcome, Run

# Or a digit. Thai, Chinese and Japanese put no space between words, so theirs do not count.
LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"


@dataclass(frozen=True)
class Answer:
    prompt: str  # the last message
    expected: str | None
    text: str
    error: str | None
    right: bool | None
    same_as_baseline: bool


@dataclass(frozen=True)
class Scores:
    endpoint: str
    accuracy: float | None  # over the questions that expect something, and that the baseline answered
    agreement: float
    errors: int
    answers: list[Answer]
    lost: int  # questions that only the baseline got right
    gained: int  # and that only this endpoint did
    accuracy_drop_interval: Interval | None  # None for the baseline, as is the next
    agreement_interval: Interval | None

    @property
    def scored(self) -> int:
        """The questions that the accuracy is over."""
        return sum(answer.right is not None for answer in self.answers)


def score(endpoint: str, questions: Sequence[Request], run: Run, *, baseline: Run) -> Scores:
    answers = [
        Answer(
            prompt=str(question.messages[-1].get("content")),
            expected=question.expected,
            text=_final(own),
            error=own.error,
            right=_contains(_final(own), question.expected) if question.expected and not other.error else None,
            same_as_baseline=bool(_final(own)) and _final(own).split() == _final(other).split(),
        )
        for question, own, other in zip(questions, run.outcomes, baseline.outcomes, strict=True)
    ]
    scored = [
        (answer.right, _contains(_final(other), answer.expected))
        for answer, other in zip(answers, baseline.outcomes, strict=True)
        if answer.expected and answer.right is not None
    ]
    lost = scored.count((False, True))
    gained = scored.count((True, False))
    same = sum(answer.same_as_baseline for answer in answers)
    drop_interval = paired_drop_interval(lost=lost, gained=gained, total=len(scored)) if scored else None
    return Scores(
        endpoint,
        accuracy=sum(right for right, _ in scored) / len(scored) if scored else None,
        agreement=same / len(answers),
        errors=sum(bool(answer.error) for answer in answers),
        answers=answers,
        lost=lost,
        gained=gained,
        accuracy_drop_interval=None if run is baseline else drop_interval,
        agreement_interval=None if run is baseline else binomial_interval(same, len(answers)),
    )


def _final(outcome: Outcome) -> str:
    """A server with no reasoning parser leaves the model's thinking in front of its answer."""
    return "" if outcome.error else (outcome.answer or "").rpartition("</think>")[2].strip()


def _contains(answer: str, expected: str) -> bool:
    """As whole words and whole numbers: 4 is not in 42, 4.5 or -4."""
    before = rf"(?<!{LETTER})" if re.match(LETTER, expected) else ""
    before += r"(?<!\d[.,])(?<!(?<!\d)[-\u2212])" if expected[0].isdigit() else ""
    after = rf"(?!{LETTER}|[.,]\d)" if re.match(LETTER, expected[-1]) else ""
    return bool(re.search(before + re.escape(expected) + after, answer, re.IGNORECASE))
