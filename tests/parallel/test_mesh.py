import random

import jax
import pytest

from tests.slices import describe_slice
from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.parallel.mesh import make_mesh


def shuffled(devices):
    return random.Random(0).sample(list(devices), len(devices))


def assert_one_bit_is_one_wire(devices):
    for index, device in enumerate(devices):
        for bit in range(len(devices).bit_length() - 1):
            partner = devices[index ^ (1 << bit)]
            steps = [abs(a - b) for a, b in zip(device.coords, partner.coords, strict=True)]
            assert steps == [[0, 0, 0], [1, 0, 0], [0, 1, 0]][bit]
            assert (device.core_on_chip != partner.core_on_chip) == (bit == 0)


def places(devices):
    return [(*device.coords, device.core_on_chip) for device in devices]


def test_one_host_is_described_and_ordered_as_libtpu_lists_it():
    """The coordinates (x, y, z, core) are those that libtpu 0.0.53.3 gives for tpu7x:2x2x1."""
    listed = [tuple(map(int, place)) for place in ("0000", "0001", "1000", "1001", "0100", "0101", "1100", "1101")]
    assert places(describe_slice()) == listed
    assert places(make_mesh(shuffled(describe_slice()), dp=8, tp=1).devices.flat) == listed


@pytest.mark.compiler
@pytest.mark.parametrize("topology", ["tpu7x:2x2x1", "tpu7x:2x2x2", "tpu7x:2x4x4", "v6e:2x4"])
def test_a_described_slice_has_the_devices_that_libtpu_gives_it(topology):
    described = describe_slice(topology)
    real = compile_only_devices(topology)
    assert sorted(places(described)) == sorted(places(real))
    assert {(device.platform, device.device_kind) for device in described} == {(real[0].platform, real[0].device_kind)}


@pytest.mark.parametrize("topology", ["tpu7x", "tpu7x:wide", "tpu7x:2x0x1", "tpu7x:2x2x2x2", "v4:2x2x1"])
def test_a_topology_that_cannot_be_described_is_refused_with_an_example(topology):
    with pytest.raises(ValueError, match="one Ironwood host is tpu7x:2x2x1"):
        describe_slice(topology)


@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (4, 1), (8, 1), (4, 2)])
def test_indices_one_bit_apart_are_wired_together_however_the_devices_are_listed(dp, tp):
    mesh = make_mesh(shuffled(describe_slice()), dp=dp, tp=tp)
    assert dict(mesh.shape) == {"dp": dp, "tp": tp}
    assert_one_bit_is_one_wire(list(mesh.devices.flat))


def test_each_host_of_a_larger_slice_keeps_its_devices_together():
    devices = describe_slice("tpu7x:2x4x4")
    for host in make_mesh(shuffled(devices), dp=8, tp=8).devices:
        assert_one_bit_is_one_wire(list(host))


def test_any_number_of_cpu_devices_makes_a_mesh():
    assert list(make_mesh(shuffled(jax.devices()), dp=3, tp=1).devices.flat) == jax.devices()[:3]


@pytest.mark.parametrize(("dp", "tp"), [(16, 1), (4, 4), (0, 1), (-2, -2)])
def test_sizes_that_the_devices_cannot_fill_are_refused(dp, tp):
    with pytest.raises(ValueError, match="product is from 1 to 8"):
        make_mesh(jax.devices(), dp=dp, tp=tp)
