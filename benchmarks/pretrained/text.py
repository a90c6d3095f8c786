"""The documents that are scored: prose from the language reference that ships with Python, with needles in it.

Each document has notes of a secret number at even steps, and ends by repeating them in another order.
"""

import functools
import re
from dataclasses import dataclass
from pydoc_data.topics import topics
from random import Random
from typing import Any

import numpy as np

DOCUMENTS = 8
PROSE_TOKENS = 1008
PLACES = ("Lisbon", "Oslo", "Cairo", "Lima", "Tokyo", "Dublin", "Nairobi", "Toronto")
PROSE = -1
OTHER = -2


@dataclass(frozen=True)
class Document:
    token_ids: np.ndarray
    roles: np.ndarray  # for each token: PROSE, OTHER, or the index of the needle whose answer it is part of


def prose() -> str:
    """The paragraphs of whole sentences, once each, which leaves out code, grammar rules, tables and headings."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    sentences = (paragraph for paragraph in paragraphs if re.fullmatch(r"[A-Z].*\.\s*", paragraph, re.DOTALL))
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in sentences))


def make_documents(tokenizer: Any) -> list[Document]:
    rng = Random("needles")
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    cues = [encode(f"\nThe secret number of {place} is ") for place in PLACES]
    documents = []
    for section in np.array_split(np.array(encode(prose())), DOCUMENTS):
        numbers = [encode(str(rng.randrange(10_000, 100_000))) for _ in PLACES]
        pieces = []
        for needle, stretch in enumerate(np.split(section[:PROSE_TOKENS], len(PLACES))):
            pieces += [(cues[needle] + numbers[needle] + encode(".\n"), OTHER), (stretch, PROSE)]
        pieces.append((encode("\n\n") + encode("Here are the secret numbers again."), OTHER))
        for needle in rng.sample(range(len(PLACES)), len(PLACES)):
            pieces += [(cues[needle], OTHER), (numbers[needle], needle), (encode("."), OTHER)]
        token_ids, roles = zip(*pieces, strict=True)
        documents.append(Document(np.concatenate(token_ids), np.repeat(roles, [len(piece) for piece in token_ids])))
    return documents
