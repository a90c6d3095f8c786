"""The requests of each level, and the questions that compare quality. Every endpoint gets the same ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

from vllm_ironwood.demo import chats
from vllm_ironwood.pilot.prompts import Message, Request, read_questions, read_trace
from vllm_ironwood.pilot.settings import DEFAULT_QUESTIONS, Agents, Fixed, Pilot, Trace

SENTENCE_TOKENS = 8  # common words take a token each in any large vocabulary, so no tokenizer is needed
DEEPEST_FACT_TOKENS = 500


@dataclass(frozen=True)
class Workload:
    settings: Fixed | Agents | Trace
    trace: list[Request]
    questions: list[Request]

    @classmethod
    def of(cls, pilot: Pilot, *, folder: Path) -> "Workload":
        """The pilot's paths are relative to `folder`."""
        settings = pilot.workload
        quality = pilot.quality
        trace = []
        if isinstance(settings, Trace):
            path = folder / Path(settings.path).expanduser()
            trace = read_trace(path, max_tokens=settings.max_tokens, ignore_keys=settings.ignore_keys)
            if len(trace) < (most := pilot.concurrency[-1]):
                raise ValueError(f"{path} has {len(trace)} requests, too few to run {most} at once; lower concurrency.")
        if not quality.path:
            count = quality.generated_questions or DEFAULT_QUESTIONS
            return cls(settings, trace, _recall_questions(count, max_tokens=quality.max_tokens))
        questions = read_questions(folder / Path(quality.path).expanduser(), max_tokens=quality.max_tokens)
        if not quality.min_agreement and not any(question.expected for question in questions):
            raise ValueError(f'No line of {quality.path} has an "expected"; add some, or set quality.min_agreement.')
        return cls(settings, trace, questions)

    def requests(self, concurrency: int) -> list[Request]:
        """In the order of sending."""
        settings = self.settings
        rng = Random(concurrency)
        if isinstance(settings, Trace):
            return self.trace
        if isinstance(settings, Agents):
            return list(_conversations(settings, concurrency, rng))
        prompts = (_filler(rng, settings.input_tokens) for _ in range(settings.rounds * concurrency))
        return [Request([chats.user(prompt)], settings.output_tokens, exact=True) for prompt in prompts]


def _conversations(agents: Agents, concurrency: int, rng: Random) -> Iterator[Request]:
    """`concurrency` conversations take their turns in rotation. Halfway, some send out sub-agents."""

    def ask(history: list[Message]) -> Request:
        return Request([*history, chats.user(_filler(rng, agents.turn_tokens))], agents.output_tokens, exact=True)

    instructions = {"role": "system", "content": _filler(rng, agents.shared_tokens)}
    for first in range(0, agents.rounds * concurrency, concurrency):
        histories = {number: [instructions] for number in range(first, first + concurrency)}
        for turn in range(agents.turns):
            for number, history in histories.items():
                if turn == agents.turns // 2 and number % agents.burst_every == 0:
                    yield from (ask(history) for _ in range(agents.sub_agents))
                yield (request := ask(history))
                histories[number] = [*request.messages, chats.assistant(_filler(rng, agents.output_tokens))]


def _recall_questions(count: int, *, max_tokens: int) -> list[Request]:
    """A longer list starts with the questions of a shorter one."""
    rng = Random(0)
    asked = (chats.recall(rng, depth_tokens=rng.randint(1, DEEPEST_FACT_TOKENS)) for _ in range(count))
    return [Request(chat.messages, max_tokens, expected=chat.answer.split()[-1].rstrip(".")) for chat in asked]


def _filler(rng: Random, tokens: int) -> str:
    return " ".join(rng.choices(_sentences(), k=max(round(tokens / SENTENCE_TOKENS), 1)))


@cache
def _sentences() -> list[str]:
    written = chats.Writer(Random(0)).sentences(100_000)
    return [sentence for sentence in written if chats.count_tokens(sentence) == SENTENCE_TOKENS]
