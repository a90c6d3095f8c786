# Of a server's ports, only the API's asks for the key.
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
  - ports:
    - {port: 8000}
---
# The doctor serves nothing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ironwood-doctor
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: ironwood-doctor
  policyTypes: [Ingress]
