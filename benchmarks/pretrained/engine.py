"""Reads the documents through vLLM's engine, and stores what it computed.

The engine returns at most 128 logprobs for a token, too few for a KL divergence. So the last hidden states are kept
as the runner hands them to its sampler, and the head later turns them into every logprob. vLLM's own logprobs of
each document's last tokens are kept too, to check that.
"""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.pretrained.text import Document

ENVIRONMENT = {
    "VLLM_PLUGINS": "ironwood",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
SETTINGS = {
    "data_parallel_size": 1,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 320,
    "num_gpu_blocks_override": 16,
    "enable_prefix_caching": False,  # every token is to be computed
}
CHECKED_TOKENS = 32


def record_in_new_process(path: Path, checkpoint: Path, documents: Sequence[Document], flags: dict[str, Any]) -> None:
    """An engine gives its memory back only when its process ends."""
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.entrypoints.llm"])
    with ProcessPoolExecutor(1, context) as process:
        process.submit(record, path, checkpoint, documents, flags).result()


def record(path: Path, checkpoint: Path, documents: Sequence[Document], flags: dict[str, Any]) -> None:
    """Write the `token_ids` of all the documents, and the `hidden` and `logprobs` of each, to an .npz file."""
    from vllm import LLM, SamplingParams  # it reads the environment on import

    longest = max(len(document.token_ids) for document in documents)
    llm = LLM(str(checkpoint), max_model_len=longest + 1, use_tqdm_on_load=False, **SETTINGS | flags)
    [chunks] = llm.collective_rpc(_keep_hidden_states)
    arrays = {}
    for index, document in enumerate(documents):
        token_ids = document.token_ids.tolist()
        first_checked = len(token_ids) - CHECKED_TOKENS
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, prompt_logprob_start=first_checked - 1)
        [output] = llm.generate([token_ids], params, use_tqdm=False)
        checked = zip(token_ids[first_checked:], output.prompt_logprobs[first_checked:], strict=True)
        arrays[f"logprobs_{index}"] = np.array([logprobs[token].logprob for token, logprobs in checked])
        arrays[f"hidden_{index}"] = np.concatenate(chunks)[:-1]  # row i predicts token i + 1
        chunks.clear()
    save_recording(path, documents, arrays)


def save_recording(path: Path, documents: Sequence[Document], arrays: dict[str, Any]) -> None:
    """An interrupted run leaves no file at `path`."""
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, token_ids=np.concatenate([document.token_ids for document in documents]), **arrays)
    partial.replace(path)


def _keep_hidden_states(worker: Any) -> list[np.ndarray]:
    """Return a list that gains the hidden states of each chunk of a prompt, as the one rank computes it."""
    chunks: list[np.ndarray] = []
    execute = worker.runner.execute

    def execute_and_keep(plan: Any) -> Any:
        forwarded = execute(plan)
        for chunk in forwarded.step.chunks:
            chunks.append(np.asarray(forwarded.hidden, np.float32)[chunk.start :][: len(chunk.positions)])
        return forwarded

    worker.runner.execute = execute_and_keep
    return chunks
