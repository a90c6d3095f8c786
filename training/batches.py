"""Training batches. Each sequence is one conversation, truncated to fit, and only its answers are learnt."""

import string
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from training.chats import NOTED, TURN_TOKENS, VOCABULARY
from training.tokenizer import TURN_END, TURN_START, make_tokenizer
from vllm_ironwood.demo.chats import REPEAT, Writer, count_tokens, draw_facts

IGNORED = -100
LONGEST_COPY = 340
PLACES_STEP = 16  # oneDNN compiles a kernel for each shape, so shapes are rounded up
JUMBLE = (*VOCABULARY, *string.ascii_uppercase, *string.digits, *",.!?'-", *(string.ascii_lowercase + "  ") * 4)
TOKENIZER = make_tokenizer()

Turn = tuple[str, str]  # a request and its answer


@dataclass(frozen=True)
class Lesson:
    seqs: int
    tokens: int  # in a sequence
    quiz_fraction: float  # of the sequences; the others only copy
    drafts: int = 0  # how deep the draft head is trained


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [seqs, tokens]
    places: Tensor  # [seqs, places]: the positions whose next token belongs to an answer, padded with 0
    targets: Tensor  # [1 + drafts, seqs, places]: the tokens that come 1, 2, ... after each place, or IGNORED


def draw_batch(rng: Random, lesson: Lesson) -> Batch:
    kinds = [_quiz if rng.random() < lesson.quiz_fraction else _copies for _ in range(lesson.seqs)]
    seqs = [_encode(rng, kind(rng, lesson.tokens), lesson.tokens) for kind in kinds]
    tokens, labels = torch.tensor(seqs).unbind(1)
    labels = torch.nn.functional.pad(labels, (0, 1 + lesson.drafts), value=IGNORED)
    learnt = labels[:, 1 : lesson.tokens + 1] != IGNORED
    count = (int(learnt.sum(1).max()) // PLACES_STEP + 1) * PLACES_STEP
    places = learnt.argsort(dim=1, descending=True, stable=True)[:, :count]
    places = places * learnt.gather(1, places)
    targets = torch.stack([labels.gather(1, places + ahead) for ahead in range(1, lesson.drafts + 2)])
    return Batch(tokens, places, targets.masked_fill(places == 0, IGNORED))


def _encode(rng: Random, turns: Iterator[Turn], length: int) -> tuple[list[int], list[int]]:
    """Return the tokens that the chat template gives, and a copy with all but the answers IGNORED."""
    tokens: list[int] = []
    labels: list[int] = []
    while len(tokens) < length:
        request, answer = next(turns)
        prompt = f"{TURN_START}user\n{request}{TURN_END}\n{TURN_START}assistant\n"
        if tokens:
            prompt = "\n" + prompt
        elif answer == NOTED and rng.random() < 0.5:
            prompt = f"{TURN_START}system\n{request}{TURN_END}"
            answer = ""
        asked = TOKENIZER.encode(prompt).ids
        answered = TOKENIZER.encode(answer + TURN_END).ids if answer else []
        tokens += asked + answered
        labels += [IGNORED] * len(asked) + answered
    return tokens[:length], labels[:length]


def _copies(rng: Random, tokens: int) -> Iterator[Turn]:
    """Texts to repeat, sized so that little of the sequence goes to a request whose answer is truncated."""
    while True:
        room = max(min((tokens - TURN_TOKENS) // 2 - 6, LONGEST_COPY), 1)
        request, answer = _copy(rng, room if rng.random() < 0.5 else rng.randint(1, room))
        tokens -= count_tokens(request) + count_tokens(answer) + TURN_TOKENS
        yield request, answer


def _copy(rng: Random, tokens: int) -> Turn:
    """A jumble has no grammar to guess from, so it teaches looking back, and it teaches the letters."""
    jumbled = rng.random() < 0.25
    text = "".join(rng.choices(JUMBLE, k=tokens)) if jumbled else " ".join(Writer(rng).sentences(tokens))
    return REPEAT + text, text


def _quiz(rng: Random, tokens: int) -> Iterator[Turn]:
    """Notes over one to three turns, then question after question, with more notes and copying in between."""
    writer = Writer(rng, draw_facts(rng, people=rng.randint(2, min(4 + tokens // 64, 14))))
    notes_tokens = int(tokens * rng.uniform(0.2, 0.5 if tokens < 1024 else 0.9))
    parts = rng.choice([1, 1, 2, 3])
    fact_fraction = rng.uniform(0.2, 0.5 if tokens > 512 else 1)
    for _ in range(parts - 1 if tokens > 64 else 0):
        yield " ".join(writer.sentences(notes_tokens // parts, fact_fraction=fact_fraction)), NOTED
    notes = writer.sentences(notes_tokens // parts, fact_fraction=fact_fraction)
    while True:
        if not writer.stated or rng.random() < 0.05:
            yield " ".join([*notes, *writer.sentences(rng.randint(1, 20), fact_fraction=0.5)]), NOTED
        else:
            fact = writer.stated.pop(rng.randrange(len(writer.stated)))
            yield " ".join([*notes, fact.question]), fact.statement
            if rng.random() < 0.1:
                writer.stated.append(fact)
        if rng.random() < 0.1:
            yield _copy(rng, rng.randint(1, 40))
        notes = writer.sentences(rng.randint(1, 12), fact_fraction=0.5) if rng.random() < 0.25 else []
