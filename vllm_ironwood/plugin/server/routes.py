"""Answers HTTP 400 for the operations that we refuse. vLLM's handlers would empty caches or reset metrics first."""

from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Annotated, Any, NoReturn

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.routing import APIRoute
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ironwood.plugin.internals.engine import RELEASE_REFUSED
from vllm_ironwood.plugin.worker.status import TAGS, UNCHANGED
from vllm_ironwood.plugin.worker.unsupported import FIXED_LAYOUT, NO_CHECKSUMS, NO_SLEEP_MODE, NO_SNAPSHOT

OPERATIONS = {
    "/scale_elastic_ep": FIXED_LAYOUT,
    "/weight_checker": NO_CHECKSUMS,
    "/checkpoint/prepare": NO_SNAPSHOT,
    "/checkpoint/restore": NO_SNAPSHOT,
}
UPDATES = (
    "/init_weight_transfer_engine",
    "/shutdown_weight_transfer_engine",
    "/start_weight_update",
    "/start_draft_weight_update",
    "/update_weights",
)
ONLY_EXTENSIONS = (
    "vllm-ironwood's worker takes other calls only from its engine; call reload_weights, or a method of "
    "--worker-extension-cls."
)
ONLY_PATHS = 'Over HTTP, reload_weights takes only "kwargs": {"weights_path": FOLDER_OR_URL}.'
NOT_PAUSED = "The KV cache can be released only while the engine is paused; call /pause first."


def refuse_routes(app: FastAPI) -> None:
    """Put a check in front of each such route that this server has. vLLM drops the route that ours repeats."""
    checks: dict[str, list[Callable]] = {path: [_refuse] for path in OPERATIONS}
    checks |= {path: [] for path in UPDATES}
    checks |= {
        "/sleep": [_check_sleep],
        "/wake_up": [_check_tags],
        "/release_kv_cache_memory": [_check_release],
        "/finish_weight_update": [_check_finish],
        "/collective_rpc": [_check_call],
    }
    for route in list(app.routes):
        if isinstance(route, APIRoute) and route.path in checks:
            ours = [Depends(check, scope="function") for check in (*checks[route.path], _report_refusals)]
            app.post(route.path, dependencies=[*ours, *route.dependencies])(route.endpoint)


def _bad_request(reason: str) -> NoReturn:
    raise HTTPException(HTTPStatus.BAD_REQUEST, reason)


async def _refuse(request: Request) -> None:
    _bad_request(OPERATIONS[request.scope["route"].path])


async def _report_refusals() -> AsyncIterator[None]:
    """What the worker refused is the caller's fault. vLLM would answer 500."""
    try:
        yield
    except Exception as error:
        if UNCHANGED not in str(error) and RELEASE_REFUSED not in str(error):
            raise
        _bad_request(str(error).partition(" method failed: ")[2] or str(error))


async def _check_sleep(request: Request, level: int = 1) -> None:
    if level >= 1 and not request.app.state.args.enable_sleep_mode:
        _bad_request(NO_SLEEP_MODE)


async def _check_tags(request: Request) -> None:
    """vLLM would only log a warning, and stay asleep."""
    known = (*TAGS, "scheduling")
    if unknown := [tag for tag in request.query_params.getlist("tags") if tag not in known]:
        _bad_request(f"There is no tag {unknown[0]!r}; use {', '.join(known)}, each in a tags= of its own.")


async def _check_release(request: Request) -> None:
    await _check_sleep(request)
    if not await request.app.state.engine_client.is_paused():
        _bad_request(NOT_PAUSED)


async def _check_finish(baseline: Annotated[dict[str, str] | None, Body(embed=True)] = None) -> None:
    if baseline is not None:
        _bad_request(f"Remove 'baseline'. {NO_CHECKSUMS}")


async def _check_call(request: Request, method: Annotated[str, Body(embed=True)]) -> None:
    """The worker's other methods would start it again or run half a step, beside the requests in progress."""
    if method == "reload_weights":
        return _check_reload(await request.json())
    extension = request.app.state.args.worker_extension_cls
    if not extension or method.startswith("__") or not hasattr(resolve_obj_by_qualname(extension), method):
        _bad_request(ONLY_EXTENSIONS)


def _check_reload(body: dict[str, Any]) -> None:
    keywords = body.get("kwargs", {})
    if body.get("args") or not isinstance(keywords, dict) or keywords.keys() - {"weights_path", "is_checkpoint_format"}:
        _bad_request(ONLY_PATHS)
