"""The worker: it passes vLLM's calls on to the runner."""
