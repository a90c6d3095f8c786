"""Every way into an API server, from its own route table."""

import functools
import re

from starlette.routing import Mount
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

KEY = "a-key-for-tests"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
KEYLESS = {("GET", path) for path in ("/health", "/health_generate", "/ping", "/metrics")}


@functools.cache
def serve_parser():
    return make_arg_parser(FlexibleArgumentParser())


def app_for(*arguments):
    """The application of `vllm serve ARGUMENTS`, with no engine behind it."""
    return build_app(serve_parser().parse_args(list(arguments)), ("generate",))


def paths_of(app):
    """With a value for each parameter, a path below each mount, and one that no route has."""
    paths = {"/", "/added-in-a-later-release"}
    for route in app.routes:
        paths.add(re.sub(r"{.*?}", "x", route.path))
        if isinstance(route, Mount):
            paths.add(f"{route.path}/x")
    return sorted(paths)


def answering(app, send):
    """The methods and paths for which `send(method, path)` gets anything but HTTP 401."""
    return {(method, path) for path in paths_of(app) for method in METHODS if send(method, path).status_code != 401}
