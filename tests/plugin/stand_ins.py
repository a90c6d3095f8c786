"""One rank's devices, which only note which tokens each slot and page stands for."""

from collections import Counter
from types import SimpleNamespace

from vllm.v1.outputs import ModelRunnerOutput

from vllm_ironwood.plugin.scheduling.steps import plan_of

PAGE = 128


class Devices:
    def __init__(self, deployment, rng):
        self.deployment, self.rng, self.seats, self.seen = deployment, rng, {}, Counter()
        self.slots, self.pages = {}, {}

    def run(self, schedules):
        plan, read, written = plan_of(schedules, self.rng, page_tokens=PAGE), set(), set()
        for new in plan.admitted:
            self.admit(new)
        for name, pages in plan.new_pages.items():
            self.seats[name].pages += pages
        for name, snapshot in plan.snapshots.items():
            self.seats[name].snapshot = snapshot
        sampled = [self.advance(self.seats[name], count, read, written) for name, count in plan.scheduled.items()]
        assert not {slot for slot, reader in read for other, writer in written if slot == other and reader != writer}
        return ModelRunnerOutput(req_ids=list(plan.scheduled), sampled_token_ids=sampled)

    def admit(self, new):
        done, text = new.cached_tokens, list(new.token_ids)
        self.seen["hits in answers"] += new.cached_slot in self.seen and done > self.seen[new.cached_slot] > 0
        self.seen["hits"] += done > 0
        self.seats[new.id] = SimpleNamespace(
            text=text, prefill=len(text), done=done, stored=done, pages=list(new.cached_pages), snapshot=(0, 0)
        )
        self.seats[new.id].own, self.seats[new.id].source = new.slot, new.cached_slot or new.slot

    def advance(self, req_idx, count, read, written):
        assert not req_idx.stored or self.slots[req_idx.source] == req_idx.text[: req_idx.stored]
        for column, page in enumerate(req_idx.pages[: -(-req_idx.done // PAGE)]):
            end = min(PAGE * (column + 1), req_idx.done)
            assert self.pages[page][:end] == req_idx.text[:end]
        ring, prefill, first = self.deployment.recurrent.replay_tokens, req_idx.done < req_idx.prefill, req_idx.done
        assert prefill or first + count <= req_idx.stored + ring
        read.add((req_idx.source, id(req_idx)))
        sure, (slot, at) = first + (count if prefill else 1), req_idx.snapshot
        if not req_idx.stored < at <= sure:
            slot, at = (
                (req_idx.own, sure)
                if prefill or first + 2 * self.deployment.decode_tokens > req_idx.stored + ring
                else (0, 0)
            )
        if slot:
            assert at == sure or not prefill
            self.slots[slot], self.seen[slot], req_idx.source, req_idx.stored = (
                req_idx.text[:at],
                req_idx.prefill,
                slot,
                at,
            )
            written.add((slot, id(req_idx)))
        req_idx.done += count if prefill else self.rng.randint(1, count)
        for column in range(first // PAGE, -(-(first + count) // PAGE)):
            self.pages[req_idx.pages[column]] = None
        sampled = [self.rng.randrange(9) for _ in range(req_idx.done + 1 - len(req_idx.text))]
        req_idx.text += sampled
        for column in range(first // PAGE, -(-req_idx.done // PAGE)):
            self.pages[req_idx.pages[column]] = req_idx.text[: min(PAGE * (column + 1), req_idx.done)]
        return sampled


def next_prompt(rng, requests):
    """It continues a recent request, or branches off one."""
    earlier = list(rng.choice(requests[-9:]).all_token_ids) if requests else []
    shared = earlier[: rng.choice([len(earlier), rng.randrange(600)])] if len(earlier) < 700 else []
    return shared + [rng.randrange(9) for _ in range(rng.choice([1, rng.randint(1, 200)]))]
