"""Several hosts: vLLM's executor carries each step to one worker on every host, and JAX joins their devices.

Every worker runs the same runner on the same plans, so all of them launch the same programs in the same order.
"""

import multiprocessing
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any

import jax
import torch
from vllm.config import ParallelConfig
from vllm.distributed import get_world_group, init_distributed_environment
from vllm.utils.network_utils import get_ip, get_open_port, join_host_port

from vllm_ironwood.doctor.start_up import Gather, on_one_host
from vllm_ironwood.log import logger

HEARTBEAT_SECONDS = 20  # of silence from a host, after which JAX ends the workers on all the others
SHUTDOWN_SECONDS = 5  # a worker that exits waits this long for the others to, and until then counts as alive


def join_hosts(parallel: ParallelConfig) -> None:
    """It must come before JAX first looks for devices."""
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    logger.info("Waiting for all %d hosts at %s:%d", parallel.nnodes, parallel.master_addr, parallel.master_port)
    timeout = timedelta(seconds=seconds) if (seconds := parallel.distributed_timeout_seconds) else None
    init_distributed_environment(parallel.nnodes, parallel.node_rank, local_rank=0, backend="gloo", timeout=timeout)
    coordinator = get_world_group().broadcast_object(join_host_port(get_ip(), get_open_port()))
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from vLLM
    jax.distributed.initialize(
        coordinator,
        num_processes=parallel.nnodes,
        process_id=parallel.node_rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=SHUTDOWN_SECONDS,
    )


def _end_with(parent: BaseProcess) -> None:
    """On any host but the first, vLLM's worker would go on serving after its `vllm serve` was killed."""
    parent.join()
    os._exit(1)


def from_all_hosts(own: Any) -> list[Any]:
    """Wait for every host, and return their values in order."""
    everyone: list[Any] = [None] * get_world_group().world_size
    torch.distributed.all_gather_object(everyone, own, group=get_world_group().cpu_group)
    return everyone


def gather_for(parallel: ParallelConfig) -> Gather:
    return from_all_hosts if parallel.nnodes > 1 else on_one_host


def check_hosts_agree(facts: Mapping[str, Any]) -> None:
    """Hosts with different programs would hang, and with different seeds they would sample different tokens."""
    everyone = from_all_hosts(dict(facts))
    for host, theirs in enumerate(everyone):
        for name, value in theirs.items():
            if value != everyone[0].get(name):
                raise ValueError(
                    f"Host {host} has {name} {value!r}, and host 0 has {everyone[0].get(name)!r}; "
                    "start all hosts with the same model, flags and version."
                )


@contextmanager
def errors_end_a_follower() -> Iterator[None]:
    """vLLM hears only from the first host. It would let another fail a step and go on, and all would then hang."""
    try:
        yield
    except Exception as error:
        if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            raise
        logger.exception("This host failed, and ends the server.")
        raise SystemExit(1) from error
