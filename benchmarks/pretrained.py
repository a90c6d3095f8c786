"""Perplexity and needle recall of a real pretrained model whose keys and values pass through each cache format.

    python -m benchmarks.pretrained    # downloads HuggingFaceTB/SmolLM2-135M-Instruct

The text is the language reference that ships with Python. Each document has notes of a secret number at even steps, and
ends by repeating them in another order. A needle is recalled if each of its digits is then the likeliest token.
"""

import functools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import torch
import transformers
from jax import Array
from tabulate import tabulate

from vllm_ironwood.kernels.attention import cache, turboquant
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.specs.codecs import CODECS, Codec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS, TEXT_TOKENS = 4, 1536
PLACES = (
    "Lisbon",
    "Oslo",
    "Cairo",
    "Lima",
    "Tokyo",
    "Dublin",
    "Nairobi",
    "Toronto",
    "Vienna",
    "Sydney",
    "Havana",
    "Delhi",
)
TEXT, OTHER = -1, -2

type Restore = Callable[[Array, Array], tuple[Array, ...]]


class Document(NamedTuple):
    token_ids: np.ndarray
    roles: np.ndarray  # for each token: TEXT, OTHER, or the needle whose answer it is part of


def documents(tokenizer: Any) -> Iterator[Document]:
    rng, encode = Random("needles"), functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    text = encode(" ".join(" ".join(topics[name].split()) for name in sorted(topics)))
    for start in np.linspace(0, len(text) - TEXT_TOKENS, DOCUMENTS, dtype=int):
        cues = [encode(f"\nThe secret number of {place} is ") for place in PLACES]
        numbers = [encode(f"{rng.randrange(10_000, 100_000)}") for _ in PLACES]
        pieces = []
        for needle, stretch in enumerate(np.split(np.array(text[start : start + TEXT_TOKENS]), len(PLACES))):
            pieces += [(cues[needle] + numbers[needle] + encode(".\n"), OTHER), (stretch, TEXT)]
        pieces.append((encode("\n\nHere are the secret numbers again."), OTHER))
        for needle in rng.sample(range(len(PLACES)), len(PLACES)):
            pieces += [(cues[needle], OTHER), (numbers[needle], needle), (encode("."), OTHER)]
        token_ids, roles = zip(*pieces, strict=True)
        yield Document(np.concatenate(token_ids), np.repeat(roles, [len(piece) for piece in token_ids]))


def through_codec(codec: Codec, k: Array, v: Array) -> tuple[Array, ...]:
    turns = turboquant.rotations(k.shape[1])
    restored = turboquant.decode(codec, turns, *turboquant.encode(codec, turns, k=k, v=v))
    return tuple(columns.T @ turns[turboquant.VECTORS] for columns in restored)


def score(model: Any, texts: list[Document], restore: Restore) -> tuple[float, float]:
    """Perplexity, and the share of needles recalled."""
    attend, restore = torch.nn.functional.scaled_dot_product_attention, jax.jit(restore)

    def attend_to_restored(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **settings: Any) -> torch.Tensor:
        restored = restore(*(vectors.reshape(-1, k.shape[-1]).numpy() for vectors in (k, v)))
        return attend(q, *(torch.tensor(np.asarray(vectors)).reshape(k.shape) for vectors in restored), **settings)

    losses, recalled = [], []
    for token_ids, roles in texts:
        with torch.no_grad(), mock.patch("torch.nn.functional.scaled_dot_product_attention", attend_to_restored):
            logits = model(torch.tensor(token_ids[None, :-1]), use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(token_ids[1:]), reduction="none")
        losses.append(loss.numpy()[roles[1:] == TEXT])
        is_right = logits.argmax(-1).numpy() == token_ids[1:]
        recalled += [is_right[roles[1:] == needle].all() for needle in range(len(PLACES))]
    return float(np.exp(np.concatenate(losses).mean())), float(np.mean(recalled))


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    texts = list(documents(transformers.AutoTokenizer.from_pretrained(MODEL)))
    formats: dict[str, Restore] = {
        "float32": lambda *vectors: vectors,
        "fp8": lambda *vectors: tuple(cache.decode(cache.encode(each, FP8), np.float32) for each in vectors),
    } | {name: functools.partial(through_codec, codec) for name, codec in CODECS.items()}
    scores = {name: score(model, texts, restore) for name, restore in formats.items()}
    rows = [(name, ppl, ppl / scores["float32"][0] - 1, recall) for name, (ppl, recall) in scores.items()]
    headers = ("format", "perplexity", "change", f"needles, of {DOCUMENTS * len(PLACES)}")
    print(tabulate(rows, headers, floatfmt=("", ".2f", "+.1%", ".0%")))


if __name__ == "__main__":
    main()
