"""Compares running endpoints under one workload, and says whether to move. It needs neither JAX nor vLLM."""
