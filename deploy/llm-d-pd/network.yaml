# These add to ../llm-d/network.yaml. The side channel and JAX's transfer server take no key, and the second picks its
# ports at start-up, so each role opens every port to the other role, and to nobody else.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ironwood-prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ironwood, llm-d.ai/role: prefill}
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: ironwood, llm-d.ai/role: decode}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ironwood-decode
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ironwood, llm-d.ai/role: decode}
  policyTypes: [Ingress, Egress]
  ingress:
  - from:
    - podSelector: &prefill
        matchLabels: {app.kubernetes.io/name: ironwood, llm-d.ai/role: prefill}
  - from: # managed Prometheus
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gmp-system}
    ports:
    - {port: 8200}
  # A request that skips prefill keeps the client's own kv_transfer_params. The server's "peers" then refuse any public
  # address, and these rules keep it from the private ones that are not a prefill server or DNS.
  egress:
  - to:
    - podSelector: *prefill
  - to:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
    - ipBlock: {cidr: 169.254.0.0/16} # where Cloud DNS and the node's DNS cache answer
    ports:
    - {port: 53, protocol: UDP}
    - {port: 53, protocol: TCP}
  - to: # the weights, and media from any --allowed-media-domains
    - ipBlock:
        cidr: 0.0.0.0/0
        except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
    ports:
    - {port: 443}
