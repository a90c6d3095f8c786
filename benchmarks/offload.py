"""Replays the agents of `agents.py` on a server whose devices hold a third of their pages, with and without offload.

python -m benchmarks.offload
"""

import os
import shlex

from tabulate import tabulate

from benchmarks.agents import BLOCK_TOKENS, CONVERSATIONS, Exchange, converse_with_server, hit_rates

RANKS = 4
PAGES = 15  # a rank's pages just hold the longest request
SMALL = shlex.split(f"--data-parallel-size {RANKS} --max-num-seqs 4 --num-gpu-blocks-override {PAGES + 1}")


def working_set(exchanges: list[Exchange]) -> int:
    """The pages that one cache of unlimited size would end up with."""
    texts = (tuple(exchange.prompt + exchange.answer[:-1]) for exchange in exchanges)
    return len({text[:end] for text in texts for end in range(BLOCK_TOKENS, len(text) + 1, BLOCK_TOKENS)})


def replay(offload: str) -> tuple[str, int, int, float, float]:
    exchanges = converse_with_server([*SMALL, *shlex.split(offload)], CONVERSATIONS)
    return offload or "none", RANKS * PAGES, working_set(exchanges), *hit_rates(exchanges)


def main() -> None:
    os.environ.update(VLLM_PLUGINS="ironwood", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    rows = [replay(offload) for offload in ("--kv-offloading-size 1", "")]
    print(tabulate(rows, ("offload", "pages on the devices", "working set", "hit rate", "possible"), floatfmt=".1%"))


if __name__ == "__main__":
    main()
