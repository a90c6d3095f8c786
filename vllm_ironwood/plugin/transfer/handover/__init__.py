"""`--kv-transfer-config`: hands a prompt's caches from a prefill server to a decode server."""
