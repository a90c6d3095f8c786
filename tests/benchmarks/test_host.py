import pytest

from benchmarks import host


@pytest.mark.parametrize("side", [host.stock, host.ours])
def test_each_side_reads_prompts_in_chunks_and_then_decodes_every_request(side):
    config, loop = side(64, "")
    for number in range(64):
        loop.scheduler.add_request(host.make_request(config, str(number), [number] * 300, 100))
    scheduled = [loop.step()[0] for _ in range(50)]
    assert scheduled[0] > 64
    assert scheduled[-1] == 64
