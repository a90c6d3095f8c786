"""What we use of vLLM that is no plugin interface. Each module checks on import that vLLM still has it."""
