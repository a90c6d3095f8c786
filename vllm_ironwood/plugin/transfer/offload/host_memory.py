"""Whether the host can give what `--kv-offloading-size` asks for."""

import os
from pathlib import Path

from vllm.config import VllmConfig

from vllm_ironwood.costs.memory import gib
from vllm_ironwood.log import logger
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.runner.host.blocks import block_bytes, kinds_of
from vllm_ironwood.specs import GIB, Deployment

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_host_memory(config: VllmConfig, deployment: Deployment) -> None:
    """Memory is taken as prefixes arrive, so too large a size would otherwise end the server hours later."""
    if not (size_bytes := ConnectorSettings.of(config).offload_bytes):
        return
    page_bytes, state_bytes = map(block_bytes, kinds_of(deployment))
    if size_bytes < (least_bytes := page_bytes + state_bytes):
        raise ValueError(f"One page and one state take {least_bytes / GIB:.3g} GiB; raise --kv-offloading-size.")
    if size_bytes >= (most_bytes := _memory_bytes()):
        raise ValueError(f"This host or container has {gib(most_bytes)} in all; lower --kv-offloading-size.")
    sizes = f"{page_bytes:,} bytes for a page, and {state_bytes:,} for a state"
    logger.info("Cached prefixes are copied to %s of host memory: %s.", gib(size_bytes), sizes)


def _memory_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return min(installed, int(limit)) if limit.isdigit() else installed
