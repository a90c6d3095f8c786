- {op: replace, path: /metadata/name, value: ironwood-decode}
- {op: replace, path: /spec/replicas, value: 1}
- {op: add, path: /spec/selector/matchLabels/llm-d.ai~1role, value: decode}
- {op: add, path: /spec/template/metadata/labels/llm-d.ai~1role, value: decode}

# The sidecar takes the router's requests, and sends each to a prefill server first. As an init container that keeps
# running, it stops only after the server has drained.
- op: add
  path: /spec/template/spec/initContainers
  value:
  - name: sidecar
    image: ghcr.io/llm-d/llm-d-router-disagg-sidecar:main # goes with the chart's version v0
    imagePullPolicy: Always
    restartPolicy: Always
    args:
    - --port=8000
    - --model-server-port=8200
    - --kv-connector=nixlv2 # the name of the kv_transfer_params protocol; NIXL itself is not used
    - --secure-serving=false
    ports:
    - {name: sidecar, containerPort: 8000}
    resources:
      requests: {cpu: 2, memory: 2Gi}
    securityContext:
      allowPrivilegeEscalation: false
- {op: test, path: /spec/template/spec/containers/0/args/1, value: --port=8000}
- {op: replace, path: /spec/template/spec/containers/0/args/1, value: --port=8200}
- {op: replace, path: /spec/template/spec/containers/0/ports/0/containerPort, value: 8200}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-prompt-tokens-details}

# A prompt that is handed over restores nothing from host memory, so offload gives way to the connector.
- {op: test, path: /spec/template/spec/containers/0/args/13, value: --kv-offloading-size=512}
- op: replace
  path: /spec/template/spec/containers/0/args/13
  value: >-
    --kv-transfer-config={"kv_connector": "IronwoodConnector", "kv_role": "kv_consumer",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"host": "$(POD_IP)", "peers": ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]}}
- {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 256Gi}
