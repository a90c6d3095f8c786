"""Answers HTTP 400 on the routes that we refuse. vLLM's handlers would empty caches or reset metrics first."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.routing import APIRoute
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ironwood.plugin.worker.unsupported import FIXED_LAYOUT, FIXED_WEIGHTS, KEEPS_MEMORY

OPERATIONS = {
    "/release_kv_cache_memory": KEEPS_MEMORY,
    "/scale_elastic_ep": FIXED_LAYOUT,
    "/init_weight_transfer_engine": FIXED_WEIGHTS,
    "/shutdown_weight_transfer_engine": FIXED_WEIGHTS,
    "/start_weight_update": FIXED_WEIGHTS,
    "/start_draft_weight_update": FIXED_WEIGHTS,
    "/update_weights": FIXED_WEIGHTS,
    "/finish_weight_update": FIXED_WEIGHTS,
    "/weight_checker": FIXED_WEIGHTS,
}
ONLY_EXTENSIONS = "vllm-ironwood's worker takes calls only from its engine; call a method of --worker-extension-cls."


def refuse_routes(app: FastAPI) -> None:
    """Put a check in front of each such route that this server has. vLLM drops the route that ours repeats."""
    checks: dict[str, Callable] = dict.fromkeys(OPERATIONS, _refuse)
    checks |= {"/sleep": _check_sleep, "/collective_rpc": _check_call}
    for route in list(app.routes):
        if isinstance(route, APIRoute) and (check := checks.get(route.path)):
            app.post(route.path, dependencies=[Depends(check), *route.dependencies])(route.endpoint)


async def _refuse(request: Request) -> None:
    raise HTTPException(HTTPStatus.BAD_REQUEST, OPERATIONS[request.scope["route"].path])


async def _check_sleep(level: int = 1) -> None:
    if level >= 1:
        raise HTTPException(HTTPStatus.BAD_REQUEST, KEEPS_MEMORY)


async def _check_call(request: Request, method: Annotated[str, Body(embed=True)]) -> None:
    """The worker's own methods would load the weights again or run half a step, beside the requests in progress."""
    extension = request.app.state.args.worker_extension_cls
    if not extension or method.startswith("__") or not hasattr(resolve_obj_by_qualname(extension), method):
        raise HTTPException(HTTPStatus.BAD_REQUEST, ONLY_EXTENSIONS)
