"""The demo model's accuracy and acceptance length under each numerical option, through the engine.

    VLLM_PLUGINS=ironwood python -m benchmarks.quality

It covers what `benchmarks.pretrained` cannot: the gated delta layers and the draft head. The acceptance length is the
mean number of tokens that a step with three drafts gives.
"""

import os
from random import Random
from typing import Any

import numpy as np
from tabulate import tabulate
from vllm import LLM, SamplingParams

from vllm_ironwood.demo import MODEL_FOLDER, chats
from vllm_ironwood.specs.codecs import CODECS

RECALLS = 100
COPIES = 12
DRAFTS = 3
EXACT = {"additional_config": {"precision": "checkpoint"}}
FAST = {"additional_config": {"precision": "fast"}}
OPTIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16, precision checkpoint": EXACT,
    "the same, FP8 pages": EXACT | {"kv_cache_dtype": "fp8"},
    "the same, bfloat16 states": EXACT | {"mamba_ssm_cache_dtype": "bfloat16"},
    "bfloat16, precision balanced": {},
    "bfloat16, precision fast": FAST,
    "fast, FP8 pages and bfloat16 states": FAST | {"kv_cache_dtype": "fp8", "mamba_ssm_cache_dtype": "bfloat16"},
    **{f"float32, {name}": {"dtype": "float32", "kv_cache_dtype": name} for name in CODECS},
}


def accuracy(llm: LLM, questions: list[chats.Chat]) -> float:
    params = SamplingParams(temperature=0, max_tokens=400)
    outputs = llm.chat([question.messages for question in questions], params, use_tqdm=False)
    return float(
        np.mean([out.outputs[0].text == question.answer for out, question in zip(outputs, questions, strict=True)])
    )


def acceptance_length(llm: LLM) -> float:
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return 1 + counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_drafts"]


def main() -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    rng = Random("quality")
    recalls = [chats.recall(rng, depth_tokens=rng.randint(1, 2000)) for _ in range(RECALLS)]
    copies = [chats.copying(rng, tokens=rng.randint(10, 200)) for _ in range(COPIES)]
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 256, "disable_log_stats": False}
    rows = []
    for name, option in OPTIONS.items():
        llm = LLM(str(MODEL_FOLDER), spec_method="mtp", spec_tokens=DRAFTS, **sizes, **option)
        rows.append((name, accuracy(llm, recalls), accuracy(llm, copies), acceptance_length(llm)))
    headers = ("option", f"recall, of {RECALLS}", f"exact copies, of {COPIES}", "acceptance length")
    print(tabulate(rows, headers, floatfmt=("", ".0%", ".0%", ".2f")))


if __name__ == "__main__":
    main()
