apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../llm-d
patches:
- path: server.yaml
  target: {kind: StatefulSet}
  options: {allowNameChange: true}
