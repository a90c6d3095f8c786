"""Everything that we add to each of vLLM's API servers."""

from fastapi import FastAPI


def attach(app: FastAPI) -> None:
    """vLLM has added its routes, and will put its own middleware around ours. Of ours, the last added runs first."""
