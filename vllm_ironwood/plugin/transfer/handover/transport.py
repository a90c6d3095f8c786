"""Carries a prefix's blocks between two servers' host memory, by JAX's transfer server.

It could fill a TPU's buffers directly, but a step that read one would then hang for as long as the peer did.
"""

import secrets
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import transfer
from vllm.utils.network_utils import join_host_port, split_host_port

from vllm_ironwood.runner.host.blocks import kinds_of
from vllm_ironwood.runner.host.mover import PrefixBlocks
from vllm_ironwood.specs import Deployment


class Transport:
    def __init__(self, host: str, deployment: Deployment) -> None:
        try:
            self._cpu, *_ = jax.devices("cpu")
        except RuntimeError:
            raise ValueError("Caches travel through host memory; unset JAX_PLATFORMS, or add cpu to it.") from None
        address = join_host_port(host, 0)
        sharding = jax.sharding.make_single_device_sharding(self._cpu)
        self._server = transfer.start_transfer_server(self._cpu.client, address, [address])
        self.port = split_host_port(self._server.address())[1]
        self._connections: dict[str, Any] = {}
        self._page, self._state = jax.tree.map(
            lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype), sharding=sharding),
            [kind.whole for kind in kinds_of(deployment)],
        )

    def post(self, blocks: PrefixBlocks, *, seconds: float) -> int:
        """Return the transfer's id. If nobody pulls in time, JAX drops the blocks at a later call."""
        transfer_id = secrets.randbits(63)
        self._server.await_pull(transfer_id, jax.device_put(blocks, self._cpu), timeout=_in(seconds))
        return transfer_id

    def pull(
        self, address: str, transfer_id: int, *, pages: int, seconds: float, wait: Callable[[], None]
    ) -> PrefixBlocks:
        """JAX can wait for ever on a frozen peer, so `wait` has to raise when the time is up."""
        if not (connection := self._connections.get(address)):
            connection = self._connections[address] = self._server.connect(address)
        try:
            blocks = connection.pull(transfer_id, [self._page] * pages + [self._state], timeout=_in(seconds))
            for array in jax.tree.leaves(blocks):
                while not array.is_ready():
                    wait()
            return jax.device_get(blocks)
        except Exception:
            self._connections.pop(address, None)
            raise


def _in(seconds: float) -> datetime:
    return datetime.now() + timedelta(seconds=seconds)
