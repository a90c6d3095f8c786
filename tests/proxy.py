"""The least that a proxy before a prefill and a decode server does. It binds to loopback."""

import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import requests

from vllm_ironwood.cli.demo import loopback

FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
PATIENCE_SECONDS = 900


def prefill_body(body: dict[str, Any]) -> dict[str, Any]:
    body = {key: value for key, value in body.items() if key not in ("stream_options", "min_tokens")}
    limits = {"max_tokens": 1} | ({"max_completion_tokens": 1} if "max_completion_tokens" in body else {})
    return body | limits | {"stream": False, "kv_transfer_params": FOR_PREFILL}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, prefill_url: str, decode_url: str) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.prefill_url = prefill_url
        self.decode_url = decode_url


class Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self._post(self.server.prefill_url, prefill_body(body))
        if reply.ok and not self.path.endswith("tokenize"):
            params = reply.json()["kv_transfer_params"]
            reply = self._post(self.server.decode_url, body | {"kv_transfer_params": params})
        with reply, suppress(ConnectionError):  # a client that hangs up ends the decode server's request
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            for chunk in reply.iter_content(None):
                self.wfile.write(chunk)

    def _post(self, url: str, body: dict[str, Any]) -> requests.Response:
        headers = {"Authorization": self.headers["Authorization"]}  # requests leaves out a header that is None
        return loopback().post(url + self.path, json=body, headers=headers, stream=True, timeout=PATIENCE_SECONDS)
