"""Parts of vLLM's own check of the API key. A guard must read a path as the router does, or it could be evaded."""

from vllm.entrypoints.serve.middleware import authenticate

from vllm_ironwood.plugin.internals.checks import require

require(authenticate, "get_route_path")
require(authenticate.AuthenticationMiddleware, "verify_token")

get_route_path = authenticate.get_route_path  # the path as the router reads it, below --root-path
AuthenticationMiddleware = authenticate.AuthenticationMiddleware
