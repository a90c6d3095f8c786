# The servers of ../llm-d as one for prefill and one for decode. router-values.yaml is for llm-d's Helm chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ironwood
resources:
- prefill
- decode
- network.yaml
patches:
# The router has prompts tokenised through this Service. In a decode pod, port 8000 is the sidecar's.
- patch: '[{"op": "replace", "path": "/spec/ports/0/targetPort", "value": 8000}]'
  target: {kind: Service}
# The sidecar asks for no key before it calls the prefill server that a header names. So the rule that admits the whole
# namespace goes, and clients come through the router, which sets that header itself.
- patch: |
    - {op: test, path: /spec/ingress/0/from, value: [{podSelector: {}}]}
    - {op: remove, path: /spec/ingress/0}
  target: {kind: NetworkPolicy, name: ironwood}
