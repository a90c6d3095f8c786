"""Answers HTTP 400 for an adapter that the worker refuses. vLLM reports all that a worker raises as HTTP 500."""

import json
import re
from http import HTTPStatus

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve import create_error_response

from vllm_ironwood.checkpoint.adapters.read import REFUSED

LOADING_ROUTES = ("/v1/load_lora_adapter", "/adapters")  # the second is SageMaker's
# The engine puts words before the worker's, and the executor of several hosts also after them.
REFUSAL = re.compile(rf"({REFUSED} .*?)(?:', please check the stack trace.*)?$", re.DOTALL)


class BlameBadAdapters:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].endswith(LOADING_ROUTES):
            return await self._app(scope, receive, send)
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self._app(scope, receive, keep)
        if messages and messages[0]["status"] == HTTPStatus.INTERNAL_SERVER_ERROR:
            body = b"".join(message.get("body", b"") for message in messages)
            if REFUSED.encode() in body and (refusal := REFUSAL.search(json.loads(body)["error"]["message"])):
                error = create_error_response(refusal[1], param="lora_path")
                return await JSONResponse(error.model_dump(), HTTPStatus.BAD_REQUEST)(scope, receive, send)
        for message in messages:
            await send(message)
