"""Turns what `engine.record` stored into logprobs over the whole vocabulary, and checks them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from benchmarks.pretrained.metrics import own_logprobs
from benchmarks.pretrained.text import Document

LOGPROB_LIMIT = 1e-3  # between two float32 computations of the same thing


class Recording:
    def __init__(self, path: Path, documents: Sequence[Document]) -> None:
        self.path = path
        self.documents = documents
        self._arrays = np.load(path)
        if not np.array_equal(self._arrays["token_ids"], np.concatenate([each.token_ids for each in documents])):
            raise SystemExit(f"{path} is of another text; delete it, and that variant runs again.")

    def logprobs(self, index: int, head: Tensor) -> Tensor:
        """A document's, f32[tokens - 1, vocab]. head: the original model's, which lacks the mixture's padding."""
        hidden = torch.from_numpy(self._arrays[f"hidden_{index}"])
        logprobs = (hidden[:, : head.shape[1]] @ head.T).log_softmax(1)
        returned = torch.from_numpy(self._arrays[f"logprobs_{index}"])
        rebuilt = own_logprobs(self.documents[index], logprobs)[-len(returned) :]
        require_close(rebuilt, returned, f"The hidden states in {self.path} and the logprobs that vLLM returned")
        return logprobs


def check_against_original(recording: Recording, original: LlamaForCausalLM) -> float:
    """Return the largest error in the logprob of any of the documents' tokens."""
    served = []
    expected = []
    for index, document in enumerate(recording.documents):
        served.append(own_logprobs(document, recording.logprobs(index, original.lm_head.weight)))
        expected.append(own_logprobs(document, original_logprobs(original, document.token_ids)))
    return require_close(torch.cat(served), torch.cat(expected), f"{recording.path} and the original model")


@torch.no_grad()
def original_logprobs(original: LlamaForCausalLM, token_ids: Sequence[int] | np.ndarray) -> Tensor:
    """f32[tokens - 1, vocab]. Row i predicts token i + 1."""
    return original(torch.as_tensor(token_ids)[None, :-1], use_cache=False).logits[0].log_softmax(1)


def require_close(logprobs: Tensor, expected: Tensor, subject: str) -> float:
    """Return the largest difference, or exit if it is over the limit or not a number."""
    error = (logprobs - expected).abs().max().item()
    if not error <= LOGPROB_LIMIT:
        raise SystemExit(f"{subject} differ by {error:.2g} in a logprob, and the limit is {LOGPROB_LIMIT}.")
    return error
