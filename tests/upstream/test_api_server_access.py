"""What the guards on keys and media rely on in vLLM."""

import inspect
import re
from pathlib import Path

import vllm
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.multimodal.media import MediaConnector

from vllm_ironwood.plugin.internals.media import ListedDomains, RedirectIsAnError

FRONTEND = [path for name in ("entrypoints", "renderers") for path in (Path(vllm.__file__).parent / name).rglob("*.py")]


def files_with(pattern):
    return {path.name for path in FRONTEND if re.search(pattern, path.read_text())}


def test_every_fetch_of_a_connector_first_calls_the_check_that_we_override():
    check = ListedDomains._assert_url_in_allowed_media_domains.__name__
    functions = map(inspect.getsource, dict(inspect.getmembers(MediaConnector, inspect.isfunction)).values())
    fetching = [source for source in functions if re.search(r"connection\.\w+\(", source)]
    assert len(fetching) == 2
    for source in fetching:
        assert source.index(f"self.{check}(url_spec)") < source.index("get_bytes(")
        assert "allow_redirects=envs.VLLM_MEDIA_URL_ALLOW_REDIRECTS" in source


def test_a_download_opens_its_response_through_the_method_that_we_override():
    opener = RedirectIsAnError.get_async_response.__name__
    assert f"async with await self.{opener}(" in inspect.getsource(HTTPConnection.async_get_bytes)


def test_the_routes_fetch_only_through_the_registrys_default_connector():
    assert envs.environment_variables["VLLM_MEDIA_CONNECTOR"]() == "http"
    assert files_with(r"MEDIA_CONNECTOR_REGISTRY\.load\(\s*envs\.VLLM_MEDIA_CONNECTOR") == {
        "content_parser.py",
        "strategies.py",
    }
    # No request steers these: `vllm run-batch`, a supervisor's probes, and the operator's --tool-server.
    clients = r"\bMediaConnector\(|global_http_connection|ClientSession\(|httpx\.|urlopen|[^.\w]requests\.(get|post)\("
    assert files_with(clients) == {"run_batch.py", "dp_supervisor.py", "tool_server.py"}


def test_vllm_checks_a_key_as_we_call_it():
    verify = AuthenticationMiddleware(None, ["key"]).verify_token
    assert [verify({"Authorization": value}) for value in ("Bearer key", "Bearer other", "key")] == [True, False, False]
