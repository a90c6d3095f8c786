# For llm-d's chart llm-d-router-standalone. See docs/routing.md.
router:
  modelServers:
    type: vllm
    matchLabels:
      app.kubernetes.io/name: ironwood
    targetPorts:
    - number: 8000
  epp:
    pluginsConfigFile: ironwood.yaml
    pluginsCustomConfig:
      ironwood.yaml: |
        apiVersion: llm-d.ai/v1
        kind: EndpointPickerConfig
        plugins:
        - type: endpoint-notification-source
        - type: token-producer
          parameters:
            modelName: Qwen/Qwen3.5-397B-A17B-FP8
            vllm: {url: "http://ironwood:8000"}
        - type: precise-prefix-cache-producer
          parameters:
            tokenProcessorConfig: {blockSizeTokens: 256}
            kvEventsConfig:
              topicFilter: kv@
              discoverPods: true
              podDiscoveryConfig: {socketPort: 5557, replaySocketPort: 5558}
        - type: prefix-cache-scorer
          parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
        - type: queue-scorer
        - type: kv-cache-utilization-scorer
        dataLayer:
          sources:
          - pluginRef: endpoint-notification-source
            extractors:
            - pluginRef: precise-prefix-cache-producer
        schedulingProfiles:
        - name: default
          plugins:
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
