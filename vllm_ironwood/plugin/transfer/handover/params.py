"""A request's `kv_transfer_params`. A proxy sends it to a prefill server first, and passes on what that returns."""

import re
from typing import Any, NamedTuple

from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from vllm_ironwood.plugin.transfer.settings import EXAMPLE, ConnectorSettings

PASS_ON = "pass on the kv_transfer_params that a vllm-ironwood prefill server returned, unchanged"
FLAGS = ("do_remote_decode", "do_remote_prefill")
PREFILL_HIT = "prefill_cached_tokens"
SOURCE_KEYS = ("remote_host", "remote_port", "remote_request_id", PREFILL_HIT)
VLLMS_PREFILL_HIT = "remote_prefill_cached_tokens"


class Source(NamedTuple):
    """Where a prompt waits to be collected."""

    host: str
    port: int
    ticket: str

    def as_params(self) -> dict[str, Any]:
        return dict(zip((*FLAGS, *SOURCE_KEYS), (False, True, *self), strict=False))


def source_of(request: Request) -> Source | None:
    params = request.kv_transfer_params or {}
    return Source(*(params[key] for key in SOURCE_KEYS[:3])) if params.get("do_remote_prefill") else None


def rename_prefill_hits(outputs: EngineCoreOutputs) -> None:
    """Under vLLM's name, the decode server would report one as `cached_tokens` even if the prompt never arrived."""
    for output in outputs.outputs:
        params = output.kv_transfer_params or {}
        if VLLMS_PREFILL_HIT in params:
            params[PREFILL_HIT] = params.pop(VLLMS_PREFILL_HIT)


def check_params(params: Any, *, max_tokens: int | None) -> None:
    """Raise ValueError unless any server with the right role could follow them. Proxies send unused keys as null."""
    if not isinstance(params, dict):
        raise ValueError("kv_transfer_params must be a JSON object.")
    given = {key: value for key, value in params.items() if value is not None}
    sends, receives = (given.pop(flag, False) for flag in FLAGS)
    if type(sends) is not bool or type(receives) is not bool or (sends and receives):
        raise ValueError(f"In kv_transfer_params, {' and '.join(FLAGS)} are true or false, and at most one is true.")
    if unknown := [key for key in given if not (receives and key in SOURCE_KEYS)]:
        remedy = PASS_ON if receives else "remove it, or make it null"
        raise ValueError(f"vllm-ironwood cannot use {str(unknown[0])[:80]!r} in these kv_transfer_params; {remedy}.")
    if sends and max_tokens != 1:
        raise ValueError("With do_remote_decode another server writes the answer; set max_tokens to 1.")
    if receives:
        host, port, ticket, cached = map(given.get, SOURCE_KEYS)
        sound = (
            isinstance(host, str) and re.fullmatch(r"[A-Za-z0-9.:-]{1,253}", host),
            type(port) is int and 0 < port < 2**16,
            isinstance(ticket, str) and re.fullmatch(r"[0-9a-f]{32}", ticket),
            cached is None or (type(cached) is int and 0 <= cached < 2**31),
        )
        for key, is_sound in zip(SOURCE_KEYS, sound, strict=True):
            if not is_sound:
                raise ValueError(f"{key} is missing from kv_transfer_params, or is not valid; {PASS_ON}.")


def fault_in_params(request: Request, settings: ConnectorSettings) -> RequestError | None:
    """The API server does not know the role, and tells the engine even of the requests that it refused."""
    if request.kv_transfer_params is None:
        return None
    try:
        check_params(request.kv_transfer_params, max_tokens=request.max_tokens)
    except ValueError as fault:
        return RequestError("validation_error", str(fault))
    for flag, is_able in zip(FLAGS, (settings.sends, settings.receives), strict=True):
        if request.kv_transfer_params.get(flag) and not is_able:
            remedy = f"send it to another, or start this one with {EXAMPLE}"
            return RequestError("validation_error", f"This server lacks the kv_role for {flag}; {remedy}.")
    if (source := source_of(request)) and not settings.may_collect_from(source.host):
        return RequestError("validation_error", f'remote_host is not among the "peers" of this server; {PASS_ON}.')
    return None
