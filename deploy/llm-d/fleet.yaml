# A StatefulSet, so that each server keeps a volume of its own.
- {op: replace, path: /kind, value: StatefulSet}
- {op: remove, path: /spec/strategy}
- {op: remove, path: /spec/progressDeadlineSeconds}
- {op: replace, path: /spec/replicas, value: 3}
- {op: add, path: /spec/podManagementPolicy, value: Parallel}
- {op: test, path: /spec/template/spec/volumes/0/name, value: data}
- {op: remove, path: /spec/template/spec/volumes/0}
- op: add
  path: /spec/volumeClaimTemplates
  value:
  - metadata: {name: data}
    spec:
      storageClassName: ironwood
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: 1000Gi}}

# The router has the servers tokenise, on routes that this flag opens. It passes on the client's API key.
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-scale-out}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: >-
    --kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558",
    "topic": "kv@$(POD_IP):8000@Qwen/Qwen3.5-397B-A17B-FP8"}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=512}
- {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 768Gi}
