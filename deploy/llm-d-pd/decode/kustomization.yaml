apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../llm-d
patches:
- path: server.yaml
  target: {kind: StatefulSet}
  options: {allowNameChange: true}
# ../prefill brings what both share.
- patch: '{"$patch": "delete", "kind": "Any", "metadata": {"name": "any"}}'
  target: {kind: StorageClass|Service|PodMonitoring|CronJob|NetworkPolicy}
