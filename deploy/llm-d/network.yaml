# The events' sockets take no key, and give the tokens of every prompt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ironwood
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: ironwood
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector: {} # the router, which is in this namespace
    ports:
    - {port: 8000}
    - {port: 5557}
    - {port: 5558}
  - from: # managed Prometheus
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: gmp-system
    ports:
    - {port: 8000}
