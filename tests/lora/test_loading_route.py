"""vLLM's handler for loading an adapter, with an engine that only raises."""

from unittest import mock

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest

from vllm_ironwood.plugin.server.adapters import BlameBadAdapters

OURS = "Cannot serve the adapter at /a. It asks for DoRA."
SEVERAL_HOSTS = f"Worker failed with error '{OURS}', please check the stack trace above for the root cause"


@pytest.mark.parametrize(
    ("raised", "status", "message"),
    [
        (f"Call to add_lora method failed: {OURS}", 400, OURS),
        (f"Call to add_lora method failed: {SEVERAL_HOSTS}", 400, OURS),
        ("The engine is dead.", 500, "The engine is dead."),
    ],
)
def test_only_a_refused_adapter_is_the_clients_fault(raised, status, message):
    models = OpenAIServingModels(mock.Mock(add_lora=mock.AsyncMock(side_effect=Exception(raised))), [])
    app = FastAPI()
    app.add_middleware(BlameBadAdapters)

    @app.post("/v1/load_lora_adapter")
    async def load(request: LoadLoRAAdapterRequest):
        failure = await models.load_lora_adapter(request)
        return JSONResponse(failure.model_dump(), failure.error.code)

    response = TestClient(app).post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "/a"})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["message"]) == (status, status, message)
