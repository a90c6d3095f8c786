"""More conversations than state slots, through one rank's scheduler. Blocks have 128 tokens here."""

import functools
import itertools
import random

import pytest

from tests.plugin.loop import build, configure, make_request, plan_alone, sample_ones
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler

SLOTS = 24
LOADS = {
    "short answers": {},
    "repeated prompts": {"new_tokens": 0},
    "shared instructions": {"instructions": 256},
    "long answers": {"answer_tokens": 140},
}


@functools.cache
def configured():
    config, _, cache = configure(4, pages=3000, tokens=2048, flags="--block-size 128", state_slots=SLOTS + 1)
    return config, cache


class Conversations:
    def __init__(self, *, instructions=0, new_tokens=128, answer_tokens=2):
        self.config, cache = configured()
        self.scheduler = build(AsyncRankScheduler, self.config, cache)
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
            schedule, _ = plan_alone(self.scheduler)
            hits += [new.num_computed_tokens for new in schedule.scheduled_new_reqs]
            self.scheduler.update_from_output(schedule, sample_ones(self.scheduler, schedule))
        self.texts[number] = list(request.all_token_ids) if self.new_tokens else prompt
        return hits[0]

    def hit_rate(self, numbers):
        return sum(self.turn(number) > len(self.instructions) for number in numbers) / len(numbers)


@pytest.mark.parametrize(("count", "load"), [*itertools.product([8, 20, 32, 64], LOADS), (200, "short answers")])
def test_hits_fall_in_proportion_when_conversations_outnumber_the_slots(count, load):
    conversations = Conversations(**LOADS[load])
    _, second, *later = [conversations.hit_rate(range(count)) for _ in range(5)]
    assert min(later) >= (1 if count == 8 else 0.7 * min(SLOTS / count, 1))
    assert second >= 0.4 * min(SLOTS / count, 1)


def test_turns_need_not_keep_their_order():
    conversations = Conversations()
    rng = random.Random(0)
    orders = [sorted(range(48), key=lambda number: number + rng.uniform(-12, 12)) for _ in range(8)]
    _, *rates = map(conversations.hit_rate, orders)
    assert min(rates) >= 0.5 * SLOTS / 48


def test_a_quick_conversation_hits_among_slow_ones_that_outnumber_the_slots():
    """Evicting the newest state would drop it. Its pace is known from its second turn."""
    conversations = Conversations()
    slow = itertools.cycle(range(60))
    for _ in range(3):
        conversations.hit_rate(range(60))
    for quick in range(100, 104):
        hits = []
        for _ in range(12):
            hits.append(conversations.turn(quick))
            conversations.hit_rate([next(slow) for _ in range(3)])
        assert all(hits[2:])


def test_shared_instructions_stay_cached_throughout():
    conversations = Conversations(instructions=256)
    hits = [conversations.turn(number) for _ in range(4) for number in range(64)]
    assert min(hits[2:]) == 256


def test_conversations_that_have_ended_give_way_to_new_ones():
    conversations = Conversations()
    for _ in range(3):
        conversations.hit_rate(range(64))
    rates = [conversations.hit_rate(range(100, 108)) for _ in range(8)]
    assert rates[-3:] == [1, 1, 1]


def test_a_conversation_that_returns_after_a_long_pause_misses_only_once():
    conversations = Conversations()
    for first in range(0, 40, 4):
        for _ in range(3):
            conversations.hit_rate(range(first, first + 4))
    assert [conversations.hit_rate([0, 36, 37, 38, 39]) for _ in range(3)] == [0.8, 1, 1]


def test_an_answer_does_not_replace_a_state_that_another_conversation_has_kept_too():
    conversations = Conversations(new_tokens=10, answer_tokens=300)
    conversations.turn(0)
    first_turn = conversations.texts.pop(0)
    conversations.answer_tokens = 600  # the same prompt again, and its answer goes on past the first one's end
    conversations.turn(0)
    conversations.texts[0] = first_turn
    assert conversations.turn(0) == 512
