"""vLLM's view of the two pools: attention pages and recurrent states."""
