"""The demo model's recall under each cache format, by how many tokens back the answer is, through the engine.

VLLM_PLUGINS=ironwood python -m benchmarks.recall
"""

import os
from random import Random

import numpy as np
from tabulate import tabulate
from vllm import LLM

from benchmarks.quality import SCORED, accuracy, prompt_logprobs
from vllm_ironwood.demo import MODEL_FOLDER, chats
from vllm_ironwood.specs.codecs import CODECS

DEPTHS, QUESTIONS = (100, 500, 1000, 2000), 20


def main() -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    rng = Random("recall")
    by_depth = [[chats.recall(rng, depth_tokens=depth) for _ in range(QUESTIONS)] for depth in DEPTHS]
    rows, exact = [], None
    for name in ("auto", "fp8", *CODECS):
        llm = LLM(str(MODEL_FOLDER), dtype="float32", kv_cache_dtype=name, max_num_seqs=16, max_num_batched_tokens=256)
        logprobs = prompt_logprobs(llm, by_depth[1][:SCORED])
        exact = logprobs if exact is None else exact
        rows.append((name, *(accuracy(llm, questions) for questions in by_depth), np.abs(logprobs - exact).mean()))
    headers = ("format", *(f"{depth:,} tokens" for depth in DEPTHS), "logprob drift")
    print(tabulate(rows, headers, floatfmt=("", *[".0%"] * len(DEPTHS), ".4f")))


if __name__ == "__main__":
    main()
