"""Cloud Storage and the Hugging Face hub, as far as their real clients need them, serving one folder on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

BUCKET = "models"
PRIVATE_BUCKET = "private"
REPOSITORY = "Example/Small"
COMMIT = "1" * 40


@contextlib.contextmanager
def serving(handler, folder):
    """Yield the server. Its `asked` lists the path of each request, and `sent` the path and length of each body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False) as server:
        server.request_queue_size = 256
        server.server_bind()
        server.server_activate()
        server.folder = folder
        server.asked = []
        server.address = f"127.0.0.1:{server.server_port}"
        server.sent = []
        server.commit = COMMIT
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def google_variables(server):
    """With these, Google's clients, native and Python, want no credentials and know no host but `server`."""
    endpoints = ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT")
    return (
        dict.fromkeys(endpoints, f"http://{server.address}")
        | dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), server.address)
        | dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1")
        | {"RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS": "1"}
    )


class _Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.asked.append(self.path)
        url = urlsplit(self.path)
        self.answer(unquote(url.path), {key: values[0] for key, values in parse_qs(url.query).items()})

    do_HEAD = do_GET

    def files(self):
        folder = self.server.folder
        return {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}

    def send(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append((self.path, len(body)))
            self.wfile.write(body)

    def refuse(self, status, message, headers=None):
        self.send(status, {"error": {"code": status, "message": message}}, headers)

    def send_file(self, path, headers=None):
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, path.read_bytes(), headers)
        size = path.stat().st_size
        first = int(span[1])
        last = min(int(span[2] or size), size - 1)
        if first > last:
            return self.refuse(416, "The requested range cannot be satisfied.")
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        self.send(206, body, {"Content-Range": f"bytes {first}-{last}/{size}"} | (headers or {}))

    def log_message(self, *_):
        pass


class CloudStorage(_Files):
    """The folder is the bucket."""

    def answer(self, path, query):
        route = re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)(?:/o(?:/(.+))?)?", path)
        bucket, name = route.groups() if route else (None, None)
        if bucket == PRIVATE_BUCKET:
            self.refuse(403, "The caller does not have storage.objects.list access.")
        elif bucket != BUCKET:
            self.refuse(404, "The specified bucket does not exist.")
        elif name is None:
            files = [(name, file) for name, file in self.files().items() if name.startswith(query.get("prefix", ""))]
            self.send(200, {"items": [{"name": n, "bucket": bucket, "size": str(f.stat().st_size)} for n, f in files]})
        elif (self.server.folder / name).is_file():
            self.send_file(self.server.folder / name)
        else:
            self.refuse(404, "No such object.")


class Hub(_Files):
    """The folder is the repository, at every commit. The server's `commit` is the one that main names."""

    def answer(self, path, query):
        files = self.files()
        name = path.split("/", 5)[-1]
        commit = path.split("/")[4] if "/resolve/" in path else self.server.commit
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            entries = [{"path": n, "size": f.stat().st_size, "oid": _digest(f)} for n, f in files.items()]
            self.send(200, [entry | {"type": "file"} for entry in entries])
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            self.send(200, {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        elif not path.startswith(f"/{REPOSITORY}/resolve/"):
            self.refuse(404, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        elif name in files:
            self.send_file(files[name], {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'})
        else:
            self.refuse(404, "Entry not found", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})


def _digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()
