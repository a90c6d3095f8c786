"""vLLM's whole app with our endpoint plugin, around an engine that records what it is asked."""

import os
from importlib.metadata import EntryPoint, EntryPoints
from unittest import mock

import pytest
from fastapi.testclient import TestClient
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.plugins import plugins_to_load
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_ironwood import plugin
from vllm_ironwood.plugin.server.routes import ONLY_EXTENSIONS, ONLY_PATHS, OPERATIONS, RELEASE_REFUSED
from vllm_ironwood.plugin.worker.status import refusal
from vllm_ironwood.plugin.worker.unsupported import NO_CHECKSUMS, NO_SLEEP_MODE

REFUSALS = [
    *((path, {"new_data_parallel_size": 2}, reason) for path, reason in OPERATIONS.items()),
    *((f"/sleep{query}", {}, NO_SLEEP_MODE) for query in ("", "?level=1", "?level=2&mode=keep", "?level=0&level=1")),
    *(("/collective_rpc", {"method": name}, ONLY_EXTENSIONS) for name in ("load_model", "sleep", "__init__")),
    ("/release_kv_cache_memory", {}, NO_SLEEP_MODE),
    ("/finish_weight_update", {"baseline": {}}, f"Remove 'baseline'. {NO_CHECKSUMS}"),
    ("/collective_rpc", {"method": "reload_weights", "args": ["/folder"]}, ONLY_PATHS),
    ("/collective_rpc", {"method": "reload_weights", "kwargs": {"path": "/folder"}}, ONLY_PATHS),
]


def make_app(**variables):
    with mock.patch.dict(os.environ, variables):
        args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
        return build_app(args, ("generate",), mock.Mock(enable_sleep_mode=True))  # for the routes that it adds


@pytest.fixture(scope="module")
def app():
    return make_app(VLLM_SERVER_DEV_MODE="1", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")


@pytest.fixture
def engine(app):
    app.state.engine_client = mock.AsyncMock()
    return app.state.engine_client


@pytest.mark.parametrize(("path", "body", "reason"), REFUSALS, ids=[path for path, *_ in REFUSALS])
def test_a_refused_operation_gets_400_and_never_reaches_the_engine(app, engine, path, body, reason):
    response = TestClient(app).post(path, json=body)
    assert (response.status_code, response.json()["error"]["message"]) == (400, reason)
    assert engine.method_calls == []


def test_what_the_worker_refuses_gets_400_and_its_other_failures_500(app, engine):
    client = TestClient(app, raise_server_exceptions=False)
    body = {"method": "reload_weights", "kwargs": {"weights_path": "/nowhere"}}
    engine.collective_rpc.side_effect = Exception(f"Call to collective_rpc method failed: {refusal('No folder.')}")
    response = client.post("/collective_rpc", json=body)
    assert (response.status_code, response.json()["error"]["message"]) == (400, "No folder. Nothing has changed.")
    engine.collective_rpc.side_effect = Exception("Call to collective_rpc method failed: The disk has gone.")
    assert client.post("/collective_rpc", json=body).status_code == 500


def test_releasing_the_kv_cache_gets_400_from_an_engine_that_is_asleep(app, engine, monkeypatch):
    monkeypatch.setattr(app.state.args, "enable_sleep_mode", True)
    engine.release_kv_cache_memory.side_effect = Exception(f"{RELEASE_REFUSED} all executor memory to be resident")
    assert TestClient(app).post("/release_kv_cache_memory").status_code == 400


def test_with_sleep_mode_only_a_wrong_tag_and_a_release_without_a_pause_are_refused(app, engine, monkeypatch):
    monkeypatch.setattr(app.state.args, "enable_sleep_mode", True)
    engine.is_paused.return_value = False
    paths = "/sleep?level=2", "/wake_up?tags=weights&tags=kv_cache", "/wake_up?tags=kv", "/release_kv_cache_memory"
    assert [TestClient(app).post(path).status_code for path in paths] == [200, 200, 400, 400]
    assert [call[0] for call in engine.method_calls] == ["sleep", "wake_up", "is_paused"]


def test_sleep_at_level_0_reaches_the_engine(app, engine):
    assert TestClient(app).post("/sleep?level=0&mode=keep").status_code == 200
    engine.sleep.assert_awaited_once_with(0, "keep", True)


def test_a_method_of_the_worker_extension_can_be_called(app, engine, monkeypatch):
    monkeypatch.setattr(app.state.args, "worker_extension_cls", "collections.Counter")
    engine.collective_rpc.return_value = [7]
    assert TestClient(app).post("/collective_rpc", json={"method": "total"}).json() == {"results": ["7"]}
    assert TestClient(app).post("/collective_rpc", json={"method": "load_model"}).status_code == 400


def test_no_route_appears_that_vllm_keeps_switched_off():
    assert TestClient(make_app()).post("/sleep?level=0").status_code == 404


def test_with_vllm_plugins_unset_the_same_plugins_load_and_ours_for_the_api_server(monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS")
    monkeypatch.setattr(plugin, "find_spec", lambda name: name if name == "libtpu" else None)
    general = plugins_to_load("vllm.general_plugins")
    plugin.register()
    assert plugins_to_load("vllm.general_plugins") == general
    assert [found.name for found in plugins_to_load(plugin.ENDPOINT_GROUP)] == ["ironwood"]


def test_naming_the_plugins_does_not_switch_on_the_routes_of_another(monkeypatch):
    groups = "vllm.general_plugins", plugin.ENDPOINT_GROUP
    installed = EntryPoints(EntryPoint(name, "a:b", group) for name in ("ironwood", "other") for group in groups)
    monkeypatch.delenv("VLLM_PLUGINS")
    monkeypatch.setattr(plugin, "find_spec", lambda name: name if name == "libtpu" else None)
    monkeypatch.setattr(plugin, "entry_points", lambda: installed)
    with pytest.raises(ValueError, match=r"Set VLLM_PLUGINS .* routes of other"):
        plugin.register()
