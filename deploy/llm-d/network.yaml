# These take the place of the rule in ../gke/network.yaml.
- op: replace
  path: /spec/ingress
  value:
  - from:
    - podSelector: {} # this namespace
    ports:
    - {port: 8000}
  - from: # managed Prometheus
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gmp-system}
    ports:
    - {port: 8000}
  # The events' sockets take no key, and give the tokens of every prompt, so only the Helm release "router" reaches
  # them. The chart gives its pods the first label with an InferencePool, and the second without.
  - from:
    - podSelector:
        matchLabels: {llm-d-router-gateway: router-epp}
    - podSelector:
        matchLabels: {llm-d-router-standalone: router-epp}
    ports:
    - {port: 8000}
    - {port: 5557}
    - {port: 5558}
