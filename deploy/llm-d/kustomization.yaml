# Three servers like the one in ../gke, for llm-d's router to choose among. router-values.yaml is for its Helm chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ironwood
resources:
- ../gke
patches:
- path: network.yaml
  target: {kind: NetworkPolicy, name: ironwood}
- path: fleet.yaml
  target: {kind: Deployment, name: ironwood}
  options: {allowKindChange: true}
- patch: '{"$patch": "delete", "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "ironwood"}}'
