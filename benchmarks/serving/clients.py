"""Runs a case against a virtual server, and reports what its clients saw after the first wave."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benchmarks.serving.cases import Case
from tests.plugin.virtual_server import ANSWER_TOKEN, Tokens, VirtualServer
from vllm_ironwood.planning.published import CHIPS, SHORTEST_FRACTION

SETTLED_RATIO = 32  # of clients to requests that wait for a first token


class Result(NamedTuple):
    tokens_per_chip_second: float  # input and output, cached or not
    first_token_seconds: float  # the 90th percentile
    padding: float  # as a fraction of the tokens that the devices compute
    tokens_per_user_second: float  # output, over a request's whole time
    mean_first_token_seconds: float


class Mark(NamedTuple):
    seconds: float
    served: float
    answered: int
    user_seconds: float  # that requests have spent in the server, added up
    tokens: Tokens


@dataclass
class Sent:
    client: int
    prompt: list[int]
    seconds: float
    max_tokens: int
    number: int
    is_in_first_wave: bool
    answered: int = 0


class Clients:
    def __init__(self, case: Case, server: VirtualServer, *, seed: int = 0) -> None:
        self.case = case
        self.server = server
        self._lengths = random.Random(seed)
        self._gaps = random.Random(seed)
        self._numbers = itertools.count()
        self._left_out = case.clients if case.waves > 1 else 0
        self._sent: dict[str, Sent] = {}
        self._served = 0.0
        self._answered = 0
        self._user_seconds = 0.0
        self._started = 0
        self._ended = 0
        self._first_token_seconds: dict[int, float] = {}

    def run(self) -> Result:
        histories = self._cache_histories()
        is_open = bool(self.case.requests_per_second)
        for client in () if is_open else range(self.case.clients):
            self._send(client, histories[client])
        self._next_arrival = self.server.seconds if is_open else math.inf
        requests = self.case.clients * self.case.waves
        if self.case.is_staggered:
            start = self._run_until(self._has_settled)
            self._left_out = self._started
            last = self._ended + requests
            end = self._run_until(lambda: self._ended >= last)
        else:
            # With a rate, both marks are arrivals, so that every policy is measured over the same time.
            count = (lambda: self._started) if is_open else (lambda: self._ended)
            start = self._run_until(lambda: count() >= self._left_out)
            end = self._run_until(lambda: count() >= requests)
        waits = [seconds for number, seconds in self._first_token_seconds.items() if number >= self._left_out]
        return Result(
            tokens_per_chip_second=(end.served - start.served) / (end.seconds - start.seconds) / CHIPS,
            first_token_seconds=float(np.percentile(waits, 90)),
            padding=1 - (end.tokens.real - start.tokens.real) / (end.tokens.padded - start.tokens.padded),
            tokens_per_user_second=(end.answered - start.answered) / (end.user_seconds - start.user_seconds),
            mean_first_token_seconds=float(np.mean(waits)),
        )

    def _has_settled(self) -> bool:
        """Whether the queue that formed behind the first wave's prompts has gone, or else that whole wave has."""
        unanswered = [sent for sent in self._sent.values() if not sent.answered]
        if len(unanswered) <= max(self.case.clients // SETTLED_RATIO, 1):
            return not any(sent.is_in_first_wave for sent in unanswered)
        return not any(sent.is_in_first_wave for sent in self._sent.values())

    def _cache_histories(self) -> list[list[int]]:
        histories = [self._text(self.case.history_tokens) for _ in range(self.case.clients)]
        for client, history in enumerate(histories):
            if history:
                self.server.add(f"history-{client}", history, 1)
        while not self.server.is_idle:
            self.server.step()
        return histories

    def _run_until(self, is_done: Callable[[], bool]) -> Mark:
        server = self.server
        while not is_done():
            if server.is_idle:
                server.seconds = max(server.seconds, self._next_arrival)
            while self._next_arrival <= server.seconds:
                self._send(0, [], at=self._next_arrival)
                self._next_arrival += self._gaps.expovariate(self.case.requests_per_second)
            before = server.seconds
            outputs = server.step()
            self._user_seconds += len(self._sent) * (server.seconds - before)
            for output in outputs:
                self._receive(output.request_id, len(output.new_token_ids), is_last=output.finished)
        return Mark(server.seconds, self._served, self._answered, self._user_seconds, replace(server.tokens))

    def _send(self, client: int, history: list[int], *, at: float | None = None) -> None:
        number = self._started
        self._started += 1
        name = f"request-{number}"
        prompt = history + self._text(self.case.input_tokens)
        is_in_first_wave = number < self.case.clients
        max_tokens = self._length(self.case.output_tokens)
        self._sent[name] = Sent(
            client, prompt, self.server.seconds if at is None else at, max_tokens, number, is_in_first_wave
        )
        if self.case.is_staggered and is_in_first_wave:  # as if the rest of its answer had come before
            max_tokens = self._lengths.randint(1, max_tokens)
        self.server.add(name, prompt, max_tokens)

    def _receive(self, name: str, tokens: int, *, is_last: bool) -> None:
        sent = self._sent[name]
        if not sent.answered:
            self._first_token_seconds[sent.number] = self.server.seconds - sent.seconds
        sent.answered += tokens
        self._served += tokens * (1 + len(sent.prompt) / sent.max_tokens)  # a prompt counts as its answer arrives
        self._answered += tokens
        if is_last:
            del self._sent[name]
            self._ended += 1
            if not self.case.requests_per_second:
                self._send(
                    sent.client, sent.prompt + [ANSWER_TOKEN] * sent.answered if self.case.history_tokens else []
                )

    def _text(self, tokens: int) -> list[int]:
        """No two are alike."""
        return [ANSWER_TOKEN + 1 + next(self._numbers)] * self._length(tokens)

    def _length(self, most: int) -> int:
        """As InferenceX draws them. A lone request has the length that is named."""
        return self._lengths.randint(math.ceil(SHORTEST_FRACTION * most), most) if self.case.clients > 1 else most
