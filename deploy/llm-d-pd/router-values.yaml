# For llm-d's chart llm-d-router-standalone, after ../llm-d/router-values.yaml. See docs/prefill-decode.md.
router:
  epp:
    pluginsConfigFile: ironwood-pd.yaml
    pluginsCustomConfig:
      ironwood-pd.yaml: |
        apiVersion: llm-d.ai/v1
        kind: EndpointPickerConfig
        plugins:
        - type: always-disagg-pd-decider
        - type: disagg-profile-handler
          parameters:
            deciders: {prefill: always-disagg-pd-decider}
        - type: prefill-filter
        - type: decode-filter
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
        - name: prefill
          plugins:
          - {pluginRef: prefill-filter}
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: queue-scorer, weight: 2}
        - name: decode # a hit here saves only a copy, so room counts for more
          plugins:
          - {pluginRef: decode-filter}
          - {pluginRef: prefix-cache-scorer, weight: 1}
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
