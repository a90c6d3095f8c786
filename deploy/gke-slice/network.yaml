apiVersion: v1
kind: Service
metadata:
  name: ironwood-slice-api # the LeaderWorkerSet makes a Service under its own name
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: ironwood-slice
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
  - {name: http, port: 8000, targetPort: http}
---
# The hosts trust each other: whoever reaches their other ports can run code on them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ironwood-slice
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: ironwood-slice
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels:
          leaderworkerset.sigs.k8s.io/name: ironwood-slice
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ironwood-slice-api
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: ironwood-slice
      leaderworkerset.sigs.k8s.io/worker-index: "0"
  policyTypes: [Ingress]
  ingress:
  - ports:
    - {port: 8000}
