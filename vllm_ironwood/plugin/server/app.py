"""Everything that we add to each of vLLM's API servers."""

from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State

from vllm_ironwood.plugin.internals.api_key import require_key
from vllm_ironwood.plugin.internals.media import restrict_media
from vllm_ironwood.plugin.internals.shutdown import GracefulShutdown
from vllm_ironwood.plugin.internals.stat_loggers import keeps_stats, receive_figures
from vllm_ironwood.plugin.server.adapters import BlameBadAdapters
from vllm_ironwood.plugin.server.bodies import CheckBodies
from vllm_ironwood.plugin.server.metrics import Metrics
from vllm_ironwood.plugin.server.routes import refuse_routes


def attach(app: FastAPI) -> None:
    """vLLM has added its routes, and will put its own middleware around ours. Of ours, the last added runs first."""
    refuse_routes(app)
    app.add_middleware(BlameBadAdapters)
    app.add_middleware(GracefulShutdown)
    restrict_media()
    app.add_middleware(CheckBodies, takes_token_ids=app.state.args.enable_prompt_token_ids)
    require_key(app)  # last, so that nothing of ours reads a request that has no key


async def connect(engine_client: Any, state: State) -> None:
    """The flags may leave the layout to the worker, so each API server asks it before it takes a request."""
    sizes, *_ = await engine_client.collective_rpc("get_rank_sizes")
    state.ranks = sizes["ranks"]
    if keeps_stats(engine_client):
        config = engine_client.vllm_config
        pages = config.cache_config.num_gpu_blocks // state.ranks - 1  # without the null page
        metrics = Metrics(config.model_config.served_model_name, pages=pages, **sizes)
        receive_figures(engine_client, metrics.observe)
