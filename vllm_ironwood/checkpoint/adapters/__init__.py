"""Reads a LoRA adapter from the files that PEFT saves."""
