"""Each manifest's API server, and any other that has a key, in this process and with no engine."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient, WebSocketDenialResponse

from tests.deploy.manifests import FOLDERS, servers
from tests.deploy.routes import KEY, KEYLESS, WITH_KEY, answering, app_for, serve_parser
from tests.proxy import Proxy
from vllm_ironwood.cli.demo import loopback

SERVERS = servers()


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("VLLM_API_KEY", None)
        yield os.environ


def client_of(app, **options):
    """A route that needs the engine gives HTTP 500 here, which still shows that the request got through."""
    return TestClient(app, raise_server_exceptions=False, **options)


@pytest.mark.parametrize("name", SERVERS)
def test_in_each_manifest_only_health_and_metrics_answer_without_the_key(name, environment):
    arguments, variables = SERVERS[name].launch(key=KEY)
    environment.update(variables)
    app = app_for(*arguments)
    assert answering(app, client_of(app).request) == KEYLESS
    probes = {probe["httpGet"]["path"] for field, probe in SERVERS[name].container.items() if field.endswith("Probe")}
    assert probes and {("GET", path) for path in probes} <= KEYLESS


@pytest.mark.parametrize("name", SERVERS)
def test_no_manifest_starts_with_an_empty_key(name, environment):
    """`launch` leaves out an optional secret, so this also shows that Kubernetes starts no pod without this one."""
    arguments, variables = SERVERS[name].launch(key="")
    environment.update(variables)
    with pytest.raises(ValueError, match="VLLM_API_KEY is empty"):
        app_for(*arguments)


def test_the_manifests_leave_every_setting_on_keys_and_media_at_its_default():
    assert {name.partition("/")[0] for name in SERVERS} == set(FOLDERS)
    defaults = vars(serve_parser().parse_args([]))
    settings = [name for name in defaults if any(word in name for word in ("allow", "trust", "media", "middleware"))]
    assert "allowed_media_domains" in settings
    for server in SERVERS.values():
        arguments, variables = server.launch(key=KEY)
        given = vars(serve_parser().parse_args(arguments))
        assert [name for name in (*settings, "api_key", "root_path") if given[name] != defaults[name]] == []
        assert {name for name in variables if name.startswith("VLLM_")} <= {"VLLM_API_KEY", "VLLM_HOST_IP"}


@pytest.mark.parametrize(
    ("flags", "variable", "message"),
    [
        (["--api-key", ""], KEY, "--api-key is empty"),
        (["--api-key", KEY, ""], None, "--api-key is empty"),
        ([], KEY + "\n", "VLLM_API_KEY ends in a space or a line break"),
        ([], " ", "VLLM_API_KEY ends in a space"),
    ],
)
def test_a_key_that_no_client_can_send_is_refused(flags, variable, message, environment):
    if variable:
        environment["VLLM_API_KEY"] = variable
    with pytest.raises(ValueError, match=message):
        app_for(*flags)


def test_any_of_the_flags_keys_will_do_and_the_variable_then_counts_for_nothing(environment):
    environment["VLLM_API_KEY"] = "third"
    client = client_of(app_for("--api-key", "first", "second"))
    replies = [
        client.get("/version", headers={"Authorization": f"Bearer {key}"}) for key in ("first", "second", "third")
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]


def test_a_server_without_a_key_asks_for_none():
    assert client_of(app_for()).get("/version").status_code == 200


def test_routes_sockets_and_applications_that_are_added_later_need_the_key(environment):
    environment["VLLM_SERVER_DEV_MODE"] = "1"
    app = app_for("--api-key", KEY, "--enable-offline-docs")
    mounted = FastAPI()
    mounted.get("/health")(lambda: "inside")
    app.mount("/mounted", mounted)
    app.get("/health/details")(lambda: "below")

    @app.websocket("/health")
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")
        await socket.close()

    client = client_of(app)
    assert answering(app, client.request) == KEYLESS
    for path in ("/mounted/health", "/health/details"):
        assert (client.get(path).status_code, client.get(path, headers=WITH_KEY).status_code) == (401, 200)
    with pytest.raises(WebSocketDenialResponse) as denial, client.websocket_connect("/health"):
        pass
    assert denial.value.status_code == 401
    with client.websocket_connect("/health", headers=dict(WITH_KEY)) as socket:
        assert socket.receive_text() == "hello"


def test_below_a_root_path_the_same_routes_are_open():
    client = client_of(app_for("--api-key", KEY, "--root-path", "/llm"))
    statuses = [client.get(path).status_code for path in ("/metrics", "/llm/metrics", "/version", "/llm/version")]
    assert statuses == [200, 200, 401, 401]


def test_a_browsers_preflight_is_answered_without_the_key_and_reaches_no_route():
    app = app_for("--api-key", KEY, "--allowed-origins", '["http://localhost"]')
    calls = []
    app.options("/counted")(lambda: calls.append(1))
    preflight = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    reply = client_of(app).options("/counted", headers=preflight)
    assert (reply.status_code, calls) == (200, []) and "POST" in reply.headers["Access-Control-Allow-Methods"]


@pytest.mark.parametrize("headers", [WITH_KEY, {}])
def test_our_proxy_passes_the_clients_key_to_both_servers(headers):
    seen = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(self.headers["Authorization"])
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"kv_transfer_params": {}}')

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        with Proxy(0, url, url) as proxy:
            for each in (server, proxy):
                threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
            loopback().post(f"http://127.0.0.1:{proxy.server_port}/v1/completions", json={}, headers=headers)
            for each in (server, proxy):
                each.shutdown()
    assert seen == [headers.get("Authorization")] * 2
