"""Who holds which recurrent state, and when it is written. No vLLM."""
