- {op: replace, path: /metadata/name, value: ironwood-prefill}
- {op: replace, path: /spec/replicas, value: 1}
- {op: add, path: /spec/selector/matchLabels/llm-d.ai~1role, value: prefill}
- {op: add, path: /spec/template/metadata/labels/llm-d.ai~1role, value: prefill}

# One rank, so that all eight devices work on each prompt.
- {op: test, path: /spec/template/spec/containers/0/args/2, value: --data-parallel-size=8}
- {op: replace, path: /spec/template/spec/containers/0/args/2, value: --tensor-parallel-size=8}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: >-
    --kv-transfer-config={"kv_connector": "IronwoodConnector", "kv_role": "kv_producer",
    "kv_connector_extra_config": {"host": "$(POD_IP)"}}
# The sidecar gives the client this server's cached_tokens, or 0 if there is none.
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-prompt-tokens-details}
