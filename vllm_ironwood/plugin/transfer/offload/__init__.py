"""`--kv-offloading-size`: keeps pages and state checkpoints in host memory."""
