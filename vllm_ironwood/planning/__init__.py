"""Says what would fit, and projects speed and cost, from config.json alone. It needs neither JAX nor vLLM."""
