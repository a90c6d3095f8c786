"""Our KV connector: offload to host memory, and a prompt's hand-over from a prefill server to a decode server."""
