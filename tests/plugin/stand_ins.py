"""One rank's devices, which only note which tokens each slot and page stands for."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from vllm.v1.outputs import ModelRunnerOutput

from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT
from vllm_ironwood.plugin.scheduling.steps import plan_of
from vllm_ironwood.state_cache.writes import LastWrite, StateOrder, state_access

PAGE = 128


@dataclass(eq=False)
class Sequence:
    text: list
    prefill: int
    done: int
    pages: list
    order: StateOrder | None = None
    last_write: LastWrite | None = None


class Devices:
    """They decide what to read and write by the function that the real ones run."""

    def __init__(self, deployment, rng):
        self.sizes = {"decode_tokens": deployment.decode_tokens, "replay_tokens": deployment.recurrent.replay_tokens}
        self.page_tokens = deployment.paged.page_tokens
        self.rng = rng
        self.sequences = {}
        self.slots = {}
        self.pages = {}
        self.in_answers = set()  # the slots whose states are past their writers' prompts
        self.seen = Counter()

    def run(self, schedules):
        plan = plan_of(schedules, self.rng, page_tokens=self.page_tokens, adapters={})
        for new in plan.admitted:
            self.seen["hits"] += new.cached_tokens > 0
            self.seen["hits in answers"] += (
                new.cached_tokens and plan.state_orders[new.id].first_slot in self.in_answers
            )
            sequence = Sequence(list(new.token_ids), len(new.token_ids), new.cached_tokens, list(new.cached_pages))
            sequence.last_write = LastWrite(NULL_STATE_SLOT, -1)  # whatever its index's last user left
            self.sequences[new.id] = sequence
        for name, pages in plan.new_pages.items():
            self.sequences[name].pages += pages
        for name, order in plan.state_orders.items():
            self.sequences[name].order = order
        accesses = {name: self.use_state(self.sequences[name], count) for name, count in plan.scheduled.items()}
        for writer, (_, written) in accesses.items():
            assert all(written not in slots for name, slots in accesses.items() if written and name != writer)
        sampled = [self.use_pages(self.sequences[name], count) for name, count in plan.scheduled.items()]
        return ModelRunnerOutput(req_ids=list(plan.scheduled), sampled_token_ids=sampled)

    def use_state(self, sequence, count):
        """Return the slots that it reads and writes."""
        is_prefill = sequence.done < sequence.prefill
        step = {"context": sequence.done, "tokens": count, "is_prefill": is_prefill}
        access = state_access(np, sequence.order, sequence.last_write, **step, **self.sizes)
        read, stored, write, write_at = map(int, vars(access).values())
        assert not stored or self.slots[read] == sequence.text[:stored]
        assert is_prefill or sequence.done + count <= stored + self.sizes["replay_tokens"]
        if write:
            assert write_at == sequence.done + count if is_prefill else write_at <= sequence.done + 1
            self.slots[write] = sequence.text[:write_at]
            (self.in_answers.discard if is_prefill else self.in_answers.add)(write)
            sequence.last_write = LastWrite(write, write_at)
        sequence.order = sequence.order._replace(first_slot=NULL_STATE_SLOT)
        return read, write

    def use_pages(self, sequence, count):
        """Return the sampled tokens."""
        first = sequence.done
        for column, page in enumerate(sequence.pages[: -(-first // self.page_tokens)]):
            end = min(self.page_tokens * (column + 1), first)
            assert self.pages[page][:end] == sequence.text[:end]
        sequence.done += count if first < sequence.prefill else self.rng.randint(1, count)
        for column in range(first // self.page_tokens, -(-(first + count) // self.page_tokens)):
            self.pages[sequence.pages[column]] = None
        sampled = [self.rng.randrange(9) for _ in range(sequence.done + 1 - len(sequence.text))]
        sequence.text += sampled
        for column in range(first // self.page_tokens, -(-sequence.done // self.page_tokens)):
            self.pages[sequence.pages[column]] = sequence.text[: min(self.page_tokens * (column + 1), sequence.done)]
        return sampled


def holds_nothing(rank):
    """Whether all of a scheduler's pages and state slots are free."""
    states = rank.states.pool
    return rank.kv_cache_manager.block_pool.get_usage() == 0 and states.free_slots == states.slots - 1


def next_prompt(rng, requests):
    """It continues a recent request, or shares a prefix with one."""
    earlier = list(rng.choice(requests[-9:]).all_token_ids) if requests else []
    shared = earlier[: rng.choice([len(earlier), rng.randrange(600)])] if len(earlier) < 700 else []
    return shared + [rng.randrange(9) for _ in range(rng.choice([1, rng.randint(1, 200)]))]


def logprobs_of(outputs, index):
    """As an API server finds them."""
    return outputs.packed_logprobs.slice_request(index).logprobs.ravel().tolist() if outputs.packed_logprobs else []
