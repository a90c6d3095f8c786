import pickle

import numpy as np

from tests.plugin.loop import configure
from vllm_ironwood.runner.host.packing import pack
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.plan import NewRequest, Sampling, StepPlan
from vllm_ironwood.state_cache.writes import StateOrder


def test_packing_leaves_the_request_table_as_it_was_and_only_advancing_moves_it():
    table = RequestTable(configure(2, pages=9, tokens=512)[1])
    request = NewRequest("a", 0, range(900), 900, Sampling(), cached_tokens=256, cached_pages=[4])
    orders = {"a": StateOrder(own_slot=1, first_slot=2)}
    plan = StepPlan(admitted=[request], state_orders=orders, new_pages={"a": [5, 6]}, scheduled={"a": 300})
    table.update(plan)
    assert table.deployment.all_buckets  # it caches them
    before = pickle.dumps(table)
    step = pack(table, plan)
    assert pickle.dumps(table) == before
    assert step.batch.new_pages[0, :2, 1:].tolist() == [[1, 5], [2, 6]]
    assert (step.batch.prefill_context[0, 0], *np.array(step.batch.state_orders)[:, 0, 0]) == (256, 1, 2, 0, 0)

    table.advance(step.req_indices, step.tokens)
    batch = pack(table, StepPlan(scheduled={"a": 10})).batch
    assert (batch.prefill_context[0, 0], *np.array(batch.state_orders)[:, 0, 0]) == (556, 1, 0, 0, 0)
    np.testing.assert_array_equal(batch.token_ids[0, :10], range(556, 566))
