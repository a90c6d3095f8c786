"""What a host does about the others. `tests/server/` joins two for real."""

from types import SimpleNamespace

import pytest

from vllm_ironwood.plugin.worker import hosts


def test_a_host_that_differs_is_named_with_the_difference(monkeypatch):
    def gather(everyone, own, group):
        everyone[:] = [own, own | {"the seed": 7}]

    monkeypatch.setattr(hosts, "get_world_group", lambda: SimpleNamespace(world_size=2, cpu_group=None))
    monkeypatch.setattr("torch.distributed.all_gather_object", gather)
    hosts.check_hosts_agree({"max_num_seqs": 4, "the seed": 7})
    with pytest.raises(ValueError, match="Host 1 has the seed 7, and host 0 has 0; start all hosts with the same"):
        hosts.check_hosts_agree({"max_num_seqs": 4, "the seed": 0})


@pytest.mark.parametrize(("host", "outcome"), [(0, ZeroDivisionError), (1, SystemExit)])
def test_an_error_that_vllm_would_not_hear_of_ends_the_host(monkeypatch, host, outcome):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: host)
    with pytest.raises(outcome), hosts.errors_end_a_follower():
        raise ZeroDivisionError
