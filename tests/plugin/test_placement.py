"""Conversations taken in turn on an idle server of several ranks. Blocks have 128 tokens here."""

import functools
import itertools

import pytest

from tests.plugin.loop import build, configure, make_request, sample_ones
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import RankOutputs

SLOTS = 24  # in all


@functools.cache
def configured(ranks, slots):
    flags = f"--block-size 128 -dp {ranks} -tp {8 // ranks}"
    config, _, cache = configure(1, pages=6000 // ranks, tokens=2048, flags=flags, state_slots=slots // ranks + 1)
    return config, cache


class Server:
    def __init__(self, ranks, *, instructions=0, new_tokens=128, answer_tokens=2, slots=SLOTS):
        self.config, cache = configured(ranks, slots)
        self.scheduler = build(DataParallelScheduler, self.config, cache)
        self.instructions = [0] * instructions
        self.new_tokens = new_tokens
        self.answer_tokens = answer_tokens
        self.texts = {}
        self.names = itertools.count()

    def turn(self, number):
        """Return how many tokens were cached."""
        prompt = self.texts.get(number, self.instructions + [2 + number] * 250) + [2 + number] * self.new_tokens
        request = make_request(self.config, str(next(self.names)), prompt, self.answer_tokens)
        self.scheduler.add_request(request)
        hits = []
        while not request.is_finished():
            step = self.scheduler.schedule()
            hits += [new.num_computed_tokens for new in step.scheduled_new_reqs]
            sampled = list(map(sample_ones, self.scheduler.ranks, step.ranks))
            self.scheduler.update_from_output(step, RankOutputs(req_ids=[], ranks=sampled))
        self.texts[number] = list(request.all_token_ids)
        return hits[0]

    def hit_rate(self, numbers):
        """A hit of the instructions alone does not count."""
        return sum(self.turn(number) > len(self.instructions) for number in numbers) / len(numbers)


@pytest.mark.parametrize("instructions", [0, 256])
@pytest.mark.parametrize(("ranks", "count"), [(8, 8), (8, 32), (2, 16), (2, 64)])
def test_the_slots_of_all_ranks_serve_conversations_that_come_one_at_a_time(ranks, count, instructions):
    """A rank of three slots that caches the instructions has one left between turns."""
    server = Server(ranks, instructions=instructions)
    _, _, *rates = [server.hit_rate(range(count)) for _ in range(4)]
    kept = ranks if instructions and ranks == 8 else 2 * SLOTS / 3
    assert min(rates) >= min(kept / count, 1)


def test_with_three_slots_a_hit_moves_on_with_its_conversation_and_no_answer_evicts_it():
    server = Server(8, answer_tokens=10)
    for _ in range(2):
        server.hit_rate(range(24))
    last_blocks = [(len(server.texts[number]) - 11) // 128 * 128 for number in range(24)]
    assert sum(server.turn(number) == last_blocks[number] for number in range(24)) == 16


def test_new_instructions_spread_over_ranks_that_are_full_of_ended_conversations():
    server = Server(2)
    server.hit_rate(range(100, 140))
    server.instructions = [1] * 256
    assert [server.hit_rate(range(16)) for _ in range(4)][-1] == 1


def test_a_few_conversations_stay_with_the_rank_that_has_their_instructions():
    server = Server(2, instructions=256, slots=80)
    assert [server.turn(number) for number in range(10)] == [0, 0, *[256] * 8]
