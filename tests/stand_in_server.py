"""A loopback server that answers as vLLM's does, with texts that a test chooses."""

import contextlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.send_error(401)
        if self.path != "/v1/models":
            return self.send_error(404)
        self.reply(json.dumps({"data": [self.server.model]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/completions"):
            return self.send_error(404)
        self.server.bodies.append(body)
        if (text := self.server.answer(body)) is None:
            return self.send_error(500)
        if not body.get("stream"):
            return self.reply(json.dumps({"choices": [{"index": 0, "message": {"content": text}}]}))
        chunks = [{"choices": [{"text": text}]}, {"usage": {"completion_tokens": body["max_tokens"]}}]
        self.reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "text/event-stream")

    def reply(self, text, kind="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def stand_in(answer=lambda body: "", *, checkpoint="nowhere", max_model_len=9216, key=None, handler=Handler):
    """Yield the URL and the requests so far. An answer of None is HTTP 500."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
        server.answer = answer
        server.key = key
        server.bodies = []
        server.model = {"id": "stand-in", "root": str(checkpoint), "max_model_len": max_model_len}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.bodies
        finally:
            server.shutdown()
