"""Real servers with the manifests' own arguments and environment, and a stand-in for a host of media.

tests/deploy/test_api_key.py shows that the manifests agree on every setting that these tests depend on.
"""

import base64
import contextlib
import io
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.deploy.manifests import servers
from tests.deploy.routes import KEY, KEYLESS, WITH_KEY, answering, app_for, paths_of
from tests.docs.pages import curl_requests, read_page
from tests.multimodal import MARKS, noise
from tests.server.test_multimodal_over_http import film, write_deciding_checkpoint
from vllm_ironwood.cli.demo import local_server, loopback

pytestmark = pytest.mark.thorough

MODEL = "small"
SMALL = f"--served-model-name={MODEL} --data-parallel-size=2 --max-num-seqs=2 --max-num-batched-tokens=16".split()
LISTED = "127.0.0.1"
UNLISTED = "localhost"  # another name of the stand-in


class MediaHost(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), MediaHandler)
        self.files = files
        self.hits = []

    def url(self, path, host=LISTED):
        return f"http://{host}:{self.server_port}{path}"


class MediaHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits.append(self.path)
        moved = self.path.startswith("/moved")
        content = self.server.files.get(self.path, b"")
        self.send_response(302 if moved else 200)
        if moved:
            self.send_header("Location", self.server.url(self.path.removeprefix("/moved"), UNLISTED))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng = np.random.default_rng(0)
    image = io.BytesIO()
    noise(rng, 64, 64).save(image, "png")
    return {"/image": image.getvalue(), "/video": film(tmp_path_factory.mktemp("film") / "film.mp4", rng, 4)[0]}


@pytest.fixture
def media(files):
    with MediaHost(files) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Only the model, its sizes and the places of files and sockets are not the manifest's."""
    checkpoint = write_deciding_checkpoint(tmp_path_factory.mktemp("multimodal"))

    @contextlib.contextmanager
    def start(name, *more):
        data = tmp_path_factory.mktemp("data")
        (_, *flags), environment = servers()[name].launch(key=KEY)
        flags = [flag.replace("/data", str(data)) for flag in flags]
        for port in (5557, 5558):
            flags = [flag.replace(f"tcp://*:{port}", f"ipc://{data}/{port}") for flag in flags]
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in environment.items():
                patch.setenv(variable, value.replace("/data", str(data)))
            with local_server(checkpoint.folder, [*flags, *SMALL, *more], log=data / "log") as url:
                yield url

    return start


def post(url, body, headers=WITH_KEY):
    return loopback().post(url, json=body, headers=headers, timeout=300)


def chat(*parts, **more):
    return {"model": MODEL, "messages": [{"role": "user", "content": list(parts)}], "max_tokens": 2} | more


def part(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def data_url(content, kind):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def requests_for(media, host):
    """Each route that takes a URL, with each form of one."""
    image = media.url("/image", host)
    video = media.url("/video", host)
    for route in ("/v1/chat/completions", "/v1/chat/completions/render", "/invocations", "/tokenize"):
        for one in (part("image", image), part("video", video), {"image_url": image}, {"video_url": video}):
            yield route, chat(one)
    yield "/v1/chat/completions/batch", chat() | {"messages": [chat(part("image", image))["messages"]]}
    turn = {"role": "user", "content": [{"type": "input_image", "image_url": image, "detail": "auto"}]}
    for route in ("/v1/responses", "/v1/responses/render"):
        yield route, {"model": MODEL, "input": [turn], "max_output_tokens": 2}
    for route in ("/v1/messages", "/v1/messages/count_tokens", "/v1/messages/render"):
        yield route, chat({"type": "image", "source": {"type": "url", "url": image}})
    question = {"type": "choice", "instructions": "Which?", "criteria": {"oak": None, "elm": None}}
    yield "/v1/systemone", {"state": "a tree", "questions": {"tree": question}, "images": [image]}
    for kind, url in (("image", image), ("video", video)):
        tokens = [MARKS[name] for name in ("vision_start", f"{kind}_pad", "vision_end")]
        body = {"token_ids": tokens, "content_parts": [{"type": f"{kind}_url", "url": url}]}
        yield "/inference/v1/generate", body | {"sampling_params": {"max_tokens": 2}}


class TestAsShipped:
    """llm-d's server is the single one with more flags, and has the most routes."""

    NAME = "llm-d/ironwood"

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, start):
        with start(cls.NAME, "--kv-offloading-size=0.01") as url:
            yield url

    @pytest.fixture(scope="class")
    @classmethod
    def app(cls, url):
        """The same application in this process, for its route table."""
        arguments, _ = servers()[cls.NAME].launch(key=KEY)
        app = app_for(*arguments)
        served = loopback().get(f"{url}/openapi.json", headers=WITH_KEY, timeout=60).json()
        assert set(served["paths"]) == set(app.openapi()["paths"])
        return app

    @pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}])
    def test_only_health_and_metrics_answer_without_the_key(self, url, app, headers):
        client = loopback()
        assert answering(app, lambda method, path: client.request(method, url + path, headers=headers)) == KEYLESS
        assert all(client.get(url + path, headers=headers).ok for _, path in KEYLESS)

    def test_no_websocket_opens_without_the_key(self, url, app):
        host, port = url.removeprefix("http://").split(":")
        for path in paths_of(app):
            with socket.create_connection((host, int(port))) as sock, pytest.raises(InvalidStatus, match="401"):
                connect(f"ws://{host}:{port}{path}", sock=sock)

    def test_what_routers_and_clients_call_answers_with_the_key(self, url):
        hello = chat({"type": "text", "text": "hello"})
        for route in ("/v1/chat/completions", "/v1/chat/completions/render", "/invocations", "/tokenize"):
            assert (reply := post(url + route, hello)).ok, reply.text
        assert post(f"{url}/v1/completions/render", {"model": MODEL, "prompt": "hello"}).ok
        for route in ("/v1/models", "/kv_event_sources", "/load", "/version"):
            assert loopback().get(url + route, headers=WITH_KEY, timeout=60).ok

    def test_the_requests_of_the_agents_page_are_answered(self, url):
        """The manifest has the page's parsers. Random weights call no tool, so two tokens are enough."""
        answer_fields = {"/v1/chat/completions": "choices", "/v1/responses": "output", "/v1/messages": "content"}
        requests = curl_requests(read_page("agents.md"))
        assert {route for route, _ in requests} == answer_fields.keys()
        for route, body in requests:
            (limit,) = body.keys() & {"max_tokens", "max_output_tokens"}
            reply = post(url + route, body | {"model": MODEL, limit: 2})
            assert reply.ok, (route, reply.text)
            assert answer_fields[route] in reply.json()

    def test_no_route_fetches_a_url_and_each_names_the_remedy(self, url, media):
        for route, body in requests_for(media, LISTED):
            reply = post(url + route, body)
            assert (reply.status_code, media.hits) == (400, []), (route, reply.text)
            assert "data: URL" in reply.text and "--allowed-media-domains" in reply.text, (route, reply.text)

    def test_a_url_in_any_other_field_or_inside_a_file_is_not_fetched(self, url, media):
        image = media.url("/image")
        video = media.url("/video")
        text = {"type": "text", "text": "hello"}
        image_part = part("image", data_url(media.files["/image"], "image/png"))
        schema = {"type": "object", "properties": {"a": {"$ref": media.url("/schema")}}}
        playlists = (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{video}.ts\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile {video}\n",
        )
        bodies = [
            chat(part("audio", image)),
            chat({"type": "image_pil", "image_pil": image}),
            chat({"image_pil": image}),
            chat({"type": "image_embeds", "image_embeds": image}),
            chat(image_part, mm_processor_kwargs={"videos": [video]}),
            chat(text, structured_outputs={"json": schema}),
            chat(text, tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}]),
            *(chat(part("video", data_url(playlist.encode(), "video/mp4"))) for playlist in playlists),
        ]
        for body in bodies:
            reply = post(f"{url}/v1/chat/completions", body)
            assert reply.status_code < 500 and not media.hits, (body, reply.text)

    @pytest.mark.parametrize(("kind", "subtype"), [("image", "png"), ("video", "mp4")])
    def test_a_data_url_is_served(self, url, files, kind, subtype):
        reply = post(f"{url}/v1/chat/completions", chat(part(kind, data_url(files[f"/{kind}"], f"{kind}/{subtype}"))))
        assert reply.ok, reply.text
        assert reply.json()["usage"]["prompt_tokens"] > 4


class TestWithAListedDomain:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, start):
        with start("gke/ironwood", "--enable-scale-out", "--allowed-media-domains", LISTED) as url:
            yield url

    def test_each_route_fetches_from_it_but_only_with_the_key(self, url, media):
        for route, body in requests_for(media, LISTED):
            media.hits.clear()
            assert (post(url + route, body, headers={}).status_code, media.hits) == (401, [])
            reply = post(url + route, body)
            assert (reply.status_code, len(media.hits)) == (200, 1), (route, reply.text)

    def test_no_route_fetches_from_another(self, url, media):
        for route, body in requests_for(media, UNLISTED):
            reply = post(url + route, body)
            assert (reply.status_code, media.hits) == (400, []), (route, reply.text)

    @pytest.mark.parametrize(("kind", "subtype"), [("image", "png"), ("video", "mp4")])
    def test_a_fetched_file_gives_the_answer_of_the_same_file_in_a_data_url(self, url, media, kind, subtype):
        fetched, attached = (
            post(f"{url}/v1/chat/completions", chat(part(kind, source), temperature=0, return_token_ids=True)).json()
            for source in (media.url(f"/{kind}"), data_url(media.files[f"/{kind}"], f"{kind}/{subtype}"))
        )
        assert fetched["prompt_token_ids"] == attached["prompt_token_ids"]
        assert fetched["choices"][0]["token_ids"] == attached["choices"][0]["token_ids"]

    @pytest.mark.parametrize("kind", ["image", "video"])
    def test_a_redirect_is_not_followed_and_is_named(self, url, media, kind):
        reply = post(f"{url}/v1/chat/completions", chat(part(kind, media.url(f"/moved/{kind}"))))
        assert (reply.status_code, media.hits) == (400, [f"/moved/{kind}"])
        assert "follows no redirects" in reply.text
