"""Replays agents' conversations through the real server, and compares its cache hits with those that are possible.

    python -m benchmarks.agents [CONVERSATIONS]

All conversations share their instructions and grow turn by turn. Halfway, every fourth sends out a burst of sub-agents
with its whole history. What is possible is what one cache of unlimited size would hit, in whole blocks, if it held
every earlier prompt and answer.
"""

import itertools
import json
import operator
import os
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tabulate import tabulate

from training.chats import NOTED
from vllm_ironwood.cli.demo import local_server, loopback
from vllm_ironwood.demo import MODEL_FOLDER, chats

CONVERSATIONS = 16
TURNS = 8
TURN_TOKENS = 300
INSTRUCTION_TOKENS = 540
SUB_AGENTS = 6
BLOCK_TOKENS = 256
FLAGS = shlex.split(
    "--data-parallel-size 8 --max-num-seqs 8 --max-num-batched-tokens 256 --api-server-count 1 "
    "--served-model-name demo --enable-prompt-tokens-details"
)


@dataclass(frozen=True)
class Exchange:
    order: int  # in which it was sent
    prompt: list[int]
    answer: list[int]
    cached: int


class Agents:
    def __init__(self, url: str) -> None:
        self.url = url
        self.exchanges = list[Exchange]()
        self._order = itertools.count()

    def converse(self, number: int) -> None:
        rng = Random(number)
        history = [chats.user(self._text(Random("instructions"), INSTRUCTION_TOKENS)), chats.assistant(NOTED)]
        for turn in range(TURNS):
            history.append(chats.user(self._text(rng, TURN_TOKENS)))
            history += [chats.assistant(NOTED), chats.user(chats.REPEAT + self._text(rng, rng.randint(5, 40)))]
            history.append(chats.assistant(self._ask(history)))
            if turn == TURNS // 2 and number % 4 == 0:
                tasks = [[*history, chats.user(chats.REPEAT + self._text(rng, 20))] for _ in range(SUB_AGENTS)]
                with ThreadPoolExecutor(SUB_AGENTS) as threads:
                    list(threads.map(self._ask, tasks))

    def _ask(self, messages: list[chats.Message]) -> str:
        order = next(self._order)
        body = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": 60, "return_token_ids": True}
        response = loopback().post(f"{self.url}/v1/chat/completions", json=body, timeout=900)
        response.raise_for_status()
        reply = response.json()
        (choice,) = reply["choices"]
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        self.exchanges.append(Exchange(order, reply["prompt_token_ids"], choice["token_ids"], cached))
        return choice["message"]["content"]

    @staticmethod
    def _text(rng: Random, tokens: int) -> str:
        return " ".join(chats.Writer(rng).sentences(tokens))


def possible_hits(exchanges: list[Exchange]) -> int:
    """A hit leaves at least one token to compute, and an answer's last token is never computed."""
    seen = list[list[int]]()
    hits = 0
    for exchange in sorted(exchanges, key=lambda exchange: exchange.order):
        same = (map(operator.eq, exchange.prompt[:-1], text) for text in seen)
        shared = max((sum(itertools.takewhile(bool, tokens)) for tokens in same), default=0)
        hits += shared // BLOCK_TOKENS * BLOCK_TOKENS
        seen.append(exchange.prompt + exchange.answer[:-1])
    return hits


def prompt_tokens(exchanges: list[Exchange]) -> int:
    return sum(len(exchange.prompt) for exchange in exchanges)


def hit_rates(exchanges: list[Exchange]) -> tuple[float, float]:
    """The fraction of prompt tokens that were cached, and the most that could have been."""
    sent = prompt_tokens(exchanges)
    return sum(exchange.cached for exchange in exchanges) / sent, possible_hits(exchanges) / sent


def converse_with_server(own_flags: list[str], conversations: int) -> list[Exchange]:
    flags = [*FLAGS, *own_flags]
    with tempfile.TemporaryDirectory() as folder, local_server(MODEL_FOLDER, flags, log=Path(folder, "log")) as url:
        agents = Agents(url)
        with ThreadPoolExecutor(conversations) as threads:
            list(threads.map(agents.converse, range(conversations)))
    return agents.exchanges


def replay(placement: str, conversations: int) -> tuple[str, int, int, float, float]:
    exchanges = converse_with_server(["--additional-config", json.dumps({"placement": placement})], conversations)
    return placement, len(exchanges), prompt_tokens(exchanges), *hit_rates(exchanges)


def main() -> None:
    os.environ.update(VLLM_PLUGINS="ironwood", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    conversations = int(sys.argv[1]) if sys.argv[1:] else CONVERSATIONS
    rows = [replay(placement, conversations) for placement in ("prefix", "round_robin")]
    print(
        tabulate(rows, ("placement", "requests", "prompt tokens", "hit rate", "possible"), floatfmt=".1%", intfmt=",")
    )


if __name__ == "__main__":
    main()
