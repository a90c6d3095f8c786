"""Scores a stored checkpoint on chats that training never drew."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random

import torch
from tabulate import tabulate

from training.chats import conversation
from training.reference import Reference
from vllm_ironwood.demo.chats import Chat, copying, recall

RECALL_DEPTHS = ((1, 250), (251, 500), (501, 1000), (1001, 1500), (1501, 2000))
COPY_LENGTHS = ((1, 100), (101, 250), (251, 320))
CHATS = 100  # for each row of the table
DRAFTS = 3
DRAFT_PLACES = 300

Task = Callable[[Random], Chat]


def report(folder: Path) -> str:
    reference = Reference(folder)
    answers = [
        (name, sum(answers_exactly(reference, chat) for chat in _draw(name, task, CHATS)))
        for name, task in _tasks().items()
    ]
    drafts = [(name, *draft_acceptance(reference, name, task)) for name, task in _draft_tasks().items()]
    tables = (
        tabulate(answers, ["Task", f"Exact answers of {CHATS}"], tablefmt="github"),
        tabulate(drafts, ["Task", *(f"Draft {depth + 1}" for depth in range(DRAFTS))], "github", floatfmt=".0%"),
    )
    return "\n\n".join(tables)


def answers_exactly(reference: Reference, chat: Chat) -> bool:
    """Greedy decoding gives the answer if and only if each of its tokens is the best after those before it."""
    prompt, answer = reference.encode(chat)
    return reference.logits(prompt + answer[:-1])[len(prompt) - 1 :].argmax(-1).tolist() == answer


def draft_acceptance(reference: Reference, name: str, task: Task, *, places: int = DRAFT_PLACES) -> list[float]:
    """For each depth, the fraction of random places in answers from which every draft up to it is right."""
    rng = Random(f"places {name}")
    accepted = []
    for chat in _draw(name, task, places // 5):
        prompt, answer = reference.encode(chat)
        tokens = prompt + answer
        hidden = reference.hidden(tokens)
        for place in rng.choices(range(len(prompt) - 1, len(tokens) - DRAFTS - 1), k=5):
            drafted = reference.draft_logits(tokens, hidden, place=place, drafts=DRAFTS).argmax(-1)
            accepted.append((drafted == torch.tensor(tokens[place + 2 : place + 2 + DRAFTS])).cumprod(0))
    return torch.stack(accepted).float().mean(0).tolist()


def _tasks() -> dict[str, Task]:
    return {
        **{f"Recall, {low:,} to {high:,} tokens back": partial(_recall, low, high) for low, high in RECALL_DEPTHS},
        **{f"Copy {low} to {high} tokens": partial(_copying, low, high) for low, high in COPY_LENGTHS},
        "Sixth turn of a conversation": lambda rng: conversation(rng, turns=6, turn_tokens=200)[-1],
    }


def _draft_tasks() -> dict[str, Task]:
    return {
        "Copy 1 to 100 tokens": partial(_copying, 1, 100),
        "Copy 251 to 320 tokens": partial(_copying, 251, 320),
        "Recall, 1 to 500 tokens back": partial(_recall, 1, 500),
    }


def _recall(low: int, high: int, rng: Random) -> Chat:
    return recall(rng, depth_tokens=rng.randint(low, high))


def _copying(low: int, high: int, rng: Random) -> Chat:
    return copying(rng, tokens=rng.randint(low, high))


def _draw(name: str, task: Task, count: int) -> Iterator[Chat]:
    return (task(Random(f"evaluation {name} {index}")) for index in range(count))
