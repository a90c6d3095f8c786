"""Everything that we add to each of vLLM's API servers."""

from fastapi import FastAPI

from vllm_ironwood.plugin.internals.api_key import require_key
from vllm_ironwood.plugin.internals.media import restrict_media
from vllm_ironwood.plugin.internals.shutdown import GracefulShutdown
from vllm_ironwood.plugin.server.bodies import CheckBodies
from vllm_ironwood.plugin.server.routes import refuse_routes


def attach(app: FastAPI) -> None:
    """vLLM has added its routes, and will put its own middleware around ours. Of ours, the last added runs first."""
    refuse_routes(app)
    app.add_middleware(GracefulShutdown)
    restrict_media()
    app.add_middleware(CheckBodies, takes_token_ids=app.state.args.enable_prompt_token_ids)
    require_key(app)  # last, so that nothing of ours reads a request that has no key
