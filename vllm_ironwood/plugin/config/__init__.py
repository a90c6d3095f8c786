"""Turns vLLM's flags into a deployment, or refuses them."""
