apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ironwood
resources:
- storage.yaml
- server.yaml
- service.yaml
- network.yaml
- monitoring.yaml
- doctor.yaml
