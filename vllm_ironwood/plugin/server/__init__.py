"""What we add to vLLM's API server."""
